"""The stages of `run`, for each kind of config."""
