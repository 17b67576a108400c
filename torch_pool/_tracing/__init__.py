"""Recording traces, and reading traces and PyTorch's snapshots."""
