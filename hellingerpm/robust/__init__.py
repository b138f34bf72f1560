"""High-breakdown building blocks: losses, IRLS, M-scale, S-estimator, MCD, L1, leverage weights."""
