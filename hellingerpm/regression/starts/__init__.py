"""Initial estimates for a regression problem."""
