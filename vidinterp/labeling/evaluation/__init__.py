"""Detection and segmentation metrics against dense ground truth."""
