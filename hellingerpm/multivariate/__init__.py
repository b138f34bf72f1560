"""Multivariate normal samples."""
