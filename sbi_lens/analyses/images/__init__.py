"""Images of lenses."""
