"""Dense boxes and masks from sparse labels."""
