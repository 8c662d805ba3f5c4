"""A Gaussian mixture in a few principal directions."""
