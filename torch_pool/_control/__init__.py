"""Watching and steering a device's pool: limits, reservations, pauses and statistics."""
