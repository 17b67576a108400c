"""What the benchmarks share: processes, device helpers, tables and the writer of the docs."""
