"""Simulation-based inference for strong gravitational lenses."""

__version__ = "0.1.0"
