"""Tables, manifests, splits and class lists."""
