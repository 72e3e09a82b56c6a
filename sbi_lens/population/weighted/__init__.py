"""The exact fit of any lenses, through weighted nodes."""
