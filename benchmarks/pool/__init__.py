"""The pool: hits, misses, threads, spilling and pausing."""
