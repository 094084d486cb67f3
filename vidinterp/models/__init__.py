"""Networks, with their loading, validation and serialization."""
