"""Attribution of a prediction to frames and image regions."""
