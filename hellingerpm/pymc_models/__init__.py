"""Models that users write in PyMC."""
