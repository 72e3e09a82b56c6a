"""From pixels to lens models: rendering, mocks, the network and its refinement."""
