"""Video classifiers: loading, preprocessing and class heads."""
