"""Compilation, linear algebra, order statistics, root finding and parallel execution."""
