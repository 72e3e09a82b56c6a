"""From a lens catalogue to dark matter and stellar masses (Sonnenfeld & Cautun 2021)."""
