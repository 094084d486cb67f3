"""Per-sample gradient norms: the plain reference, and the fast paths checked against it."""
