"""State estimators and bad-data identification."""
