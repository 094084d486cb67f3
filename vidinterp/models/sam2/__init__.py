"""SAM 2 (Ravi et al. 2024), as a cached object tracker and as a segmenter."""
