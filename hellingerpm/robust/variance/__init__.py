"""Robust estimation of a standard deviation that varies with the predictors."""
