"""Families that are built from another: by a link, a point mass at zero, or rounding."""
