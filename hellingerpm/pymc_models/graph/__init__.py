"""Analysis and evaluation of a PyMC model's graph."""
