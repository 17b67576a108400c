"""Recording, reading and replaying traces."""
