"""Configs and cluster files."""
