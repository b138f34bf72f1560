"""Affinities, distances, scores, Fisher matrices and a goodness-of-fit test."""

from hellingerpm.measures.distances import affinity, fisher_rao_distance, hellinger_distance
from hellingerpm.measures.goodness import goodness_of_fit
from hellingerpm.measures.information import fisher_matrix, score

__all__ = [
    "affinity",
    "fisher_matrix",
    "fisher_rao_distance",
    "goodness_of_fit",
    "hellinger_distance",
    "score",
]
