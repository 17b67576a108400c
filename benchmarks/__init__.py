"""torch_pool beside its rivals. docs/benchmarks.md gives the method."""
