"""Action detectors and object segmenters."""
