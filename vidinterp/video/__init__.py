"""Frame-accurate reading of video files and image sequences."""
