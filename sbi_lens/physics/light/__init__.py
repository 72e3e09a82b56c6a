"""Profiles of surface brightness."""
