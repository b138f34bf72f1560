"""The Hellinger posterior of a PyMC model."""
