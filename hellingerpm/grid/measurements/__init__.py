"""The measurement model: meters, their equations and the Jacobian."""
