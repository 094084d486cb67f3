"""Run directories, and the resumable job that writes them."""
