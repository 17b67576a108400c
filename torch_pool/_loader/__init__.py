"""Compiles the native module for the installed PyTorch, caches it and loads it."""
