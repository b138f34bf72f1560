"""The data that a study passes to its estimators, and the validation of study arguments."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from hellingerpm.data.rows import read_array_data, read_sample_data
from hellingerpm.data.tables import as_numbers
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.validation import check_positive

MAX_SIZE = 10_000_000


@dataclass(frozen=True)
class StudyData:
    """A design and responses. A sample has a column of ones, and no `terms`.

    Attributes
    ----------
    labels
        The names of the model's parameters.
    model_keywords
        The keyword arguments of `Model` for these rows, such as `family`.
    """

    X: Array
    y: Array
    terms: tuple[str, ...]
    labels: tuple[str, ...]
    model_keywords: Mapping[str, Any] = field(default_factory=dict)

    def append_point(self, x: Array, y: float, copy_count: int = 1) -> Self:
        """Return the data with `copy_count` copies of the row (`x`, `y`) appended."""
        return replace(
            self,
            X=np.vstack([self.X, np.tile(x, (copy_count, 1))]),
            y=np.r_[self.y, np.full(copy_count, y)],
        )


def read_user_data(data: Any) -> StudyData:
    """Read a user's sample, or a tuple of a design matrix and a response."""
    if isinstance(data, tuple) and len(data) == 2 and np.ndim(data[0]):
        model_data = read_array_data(data[0], data[1], {})
        terms = tuple(model_data.predictors.terms)
        return StudyData(
            model_data.X, model_data.y, terms, (*make_coefficient_labels(terms), "sigma")
        )
    if not np.ndim(data):
        raise TypeError(
            f"data must be a Population, a vector or (X, y); got {type(data).__name__}."
        )
    model_data = read_sample_data(data, {})
    return StudyData(model_data.X, model_data.y, (), ("mu", "sigma"))


def make_coefficient_labels(terms: tuple[str, ...]) -> list[str]:
    """Return the labels that a fit gives to these terms' coefficients."""
    return [f"coef[{term}]" for term in terms]


def read_finite_vector(name: str, values: Any) -> Array:
    """Return a number or a vector as a vector, or raise an error that names it."""
    numbers = np.atleast_1d(as_numbers(values, name))
    if numbers.ndim != 1 or not numbers.size or not np.isfinite(numbers).all():
        raise ValueError(f"{name} must be a finite number or a vector of them; got {values!r}.")
    return numbers.copy()


def check_fractions(values: Any, name: str = "contamination") -> Array:
    """Return `values` as a vector of contamination fractions in [0, 1)."""
    fractions = read_finite_vector(name, values)
    if ((fractions < 0) | (fractions >= 1)).any():
        raise ValueError(f"{name} must be at least 0 and below 1; got {values!r}.")
    return fractions


def check_size(size: Any, minimum: int = 1, name: str = "size") -> int:
    """Return `size` as an int, after checking that it is between `minimum` and `MAX_SIZE`."""
    check_positive(name, size, integer=True)
    if not minimum <= size <= MAX_SIZE:
        raise ValueError(f"{name} must be between {minimum} and {MAX_SIZE:,}; got {size:,}.")
    return int(size)
