"""What was observed: pixels, PSFs and noise."""
