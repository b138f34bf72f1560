"""Regressions with a linear predictor, and univariate samples."""
