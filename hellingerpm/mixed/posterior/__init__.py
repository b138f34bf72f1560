"""The posterior of a mixed model."""
