"""torch_pool beside its rivals. docs/benchmarks.md gives the method.

Each benchmark is one module, in the folder named after the layer that it measures. Its
`run(bench)` yields tables, each with the key of its place in the docs.
"""
