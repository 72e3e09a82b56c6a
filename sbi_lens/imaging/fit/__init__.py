"""From pixels to a posterior and a verdict."""
