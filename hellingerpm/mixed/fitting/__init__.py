"""The likelihood of a mixed model, its maximization, and the Hellinger weights."""
