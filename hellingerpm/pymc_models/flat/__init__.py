"""The fit of a PyMC model without random effects."""
