"""The fit of a PyMC model with random effects, by the Laplace approximation."""
