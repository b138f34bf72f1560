"""The posterior distribution of the state."""
