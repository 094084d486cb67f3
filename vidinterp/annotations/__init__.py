"""Box and mask labels: reading, validation, merging and export."""
