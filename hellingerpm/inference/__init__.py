"""The solution interface, the bootstrap, pseudo-likelihoods and samplers."""
