"""Mass profiles, and how they bend light."""
