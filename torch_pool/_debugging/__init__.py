"""The debugging mode, which catches memory bugs at their line."""
