"""Argument checks and user-facing warnings."""

import os
import warnings
from collections.abc import Iterable
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np


def warn_user(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that points at the user's own line."""
    warnings.warn(message, category, skip_file_prefixes=(_PACKAGE_DIRECTORY,))


_PACKAGE_DIRECTORY = str(Path(__file__).parents[1]) + os.sep


def check_choice(name: str, value: Any, choices: Iterable[str]) -> None:
    """Raise a ValueError that lists the choices, unless `value` is one of them."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def check_positive(name: str, value: Any, *, integer: bool = False) -> None:
    """Raise an error unless `value` is a finite number above zero."""
    if isinstance(value, bool) or not isinstance(value, Integral if integer else Real):
        raise TypeError(f"{name} must be {'an integer' if integer else 'a number'}; got {value!r}.")
    if not 0 < float(value) < np.inf:
        raise ValueError(f"{name} must be positive and finite; got {value!r}.")


def check_probability(name: str, value: Any) -> None:
    """Raise an error unless `value` lies strictly between 0 and 1."""
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ValueError(f"{name} must be a number between 0 and 1; got {value!r}.")
