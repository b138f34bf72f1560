"""The objective, weights and initial estimates that all fits of a PyMC model share."""
