"""Priors, optimisation, sampling and calibration. Nothing here knows of lensing."""
