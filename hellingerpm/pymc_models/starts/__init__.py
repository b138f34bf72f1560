"""Initial estimates of a PyMC model, and the choice among them."""
