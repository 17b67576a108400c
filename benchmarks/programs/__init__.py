"""The jobs that the benchmarks run. Nothing here measures."""
