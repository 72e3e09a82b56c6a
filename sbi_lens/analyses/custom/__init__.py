"""A user's own simulator."""
