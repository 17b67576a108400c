"""Running under a cap."""
