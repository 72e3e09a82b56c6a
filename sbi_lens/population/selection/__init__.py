"""From the parent galaxies to the lenses that a survey finds."""
