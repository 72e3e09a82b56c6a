"""Catalogues of measured lenses."""
