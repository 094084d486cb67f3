"""Reports: notebooks executed on runs, and rendered to one directory."""
