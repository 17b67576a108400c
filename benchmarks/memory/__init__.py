"""Memory by hand."""
