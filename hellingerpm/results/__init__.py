"""Labeled results: fits, summaries, hypothesis tests, comparisons and DataTrees."""
