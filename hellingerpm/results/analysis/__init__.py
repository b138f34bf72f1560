"""Tests of terms, marginal effects, contrasts and row diagnostics, for every model type."""
