"""Reads and checks users' tables and FITS files."""
