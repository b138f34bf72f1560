"""Objective functions of a regression problem, with their gradients and metrics."""
