"""A lensed quasar with flexible light."""
