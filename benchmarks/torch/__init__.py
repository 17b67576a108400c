"""Whole PyTorch jobs."""
