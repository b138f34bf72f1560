"""Priors, pseudo-likelihoods and posterior sampling for a regression problem."""
