"""Sparse linear algebra on the gain matrix."""
