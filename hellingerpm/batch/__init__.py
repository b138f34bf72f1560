"""One fit for each group of rows, or for each response."""
