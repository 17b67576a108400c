"""Pinned host memory."""
