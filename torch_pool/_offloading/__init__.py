"""The `offload` setting: finds the cold bytes of a job, and has the pool move them."""
