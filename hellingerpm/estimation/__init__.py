"""The affinity graph, kernel density estimates, Hellinger weights and the optimizer."""
