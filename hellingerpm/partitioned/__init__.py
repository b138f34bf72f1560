"""Regressions on Dask collections, which are read one partition at a time."""
