"""Priors, stores, clusters, networks and samplers. Nothing here knows about lensing."""
