"""The neural fit of any lenses."""
