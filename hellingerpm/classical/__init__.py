"""Classical robust estimators of a linear model."""
