"""Hellinger and maximum likelihood estimates of a regression problem."""
