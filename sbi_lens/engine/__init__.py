"""Priors, stores, clusters, networks and samplers. Nothing here knows about lensing."""

import warnings

# Importing sbi in a notebook complains about a progress bar that is never shown.
warnings.filterwarnings("ignore", "IProgress not found", module="tqdm")
