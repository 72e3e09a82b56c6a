"""From lens models and time delays to distances and H0."""
