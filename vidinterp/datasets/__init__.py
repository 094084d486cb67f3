"""Manifests from the index files of public datasets, and the synthetic dataset."""
