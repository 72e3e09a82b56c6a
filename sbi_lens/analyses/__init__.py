"""Each kind of analysis: its config, and how its mocks are made and fitted."""
