"""Logging, files, validation and concurrency, with no knowledge of videos or models."""
