"""Propagation of drawn boxes and masks with SAM 2."""
