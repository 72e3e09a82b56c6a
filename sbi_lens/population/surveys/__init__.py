"""Mock surveys of any mass model, with any measurements and any selection."""
