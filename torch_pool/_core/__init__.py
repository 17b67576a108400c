"""The values that every feature takes: sizes, settings and devices."""
