"""Arguments to function calls, and nothing more."""
