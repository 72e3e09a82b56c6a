"""Networks that give the posterior of a lens from its pixels, for many lenses at once."""
