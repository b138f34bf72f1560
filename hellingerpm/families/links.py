"""Link functions, which map a parameter's range to the real line."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from scipy.special import expit, logit


class Link(NamedTuple):
    """A link, its inverse and its derivative for arrays, then the link and inverse for tensors."""

    forward: Callable[[Any], Any]
    inverse: Callable[[Any], Any]
    slope: Callable[[Any], Any]
    symbolic: Callable[[Any], Any]
    symbolic_inverse: Callable[[Any], Any]


def _identity(value: Any) -> Any:
    return value


LINKS = {
    "identity": Link(_identity, _identity, np.ones_like, _identity, _identity),
    "log": Link(np.log, np.exp, np.reciprocal, pt.log, pt.exp),
    "logit": Link(logit, expit, lambda p: 1 / (p * (1 - p)), pt.special.logit, pt.sigmoid),
}


def apply_links(link_names: Any, field: str, values: Any) -> Any:
    """Apply one function of each entry's link along the last axis of `values`.

    `link_names` has a key of `LINKS` for each entry, and `field` names a field of `Link`.
    """
    link_names, result = np.asarray(link_names), np.array(values, dtype=np.float64)
    # Transposing puts the entries first, where a mask is fastest.
    entries = result.T
    for name in set(link_names.tolist()):
        if (function := getattr(LINKS[name], field)) is not _identity:
            mask = link_names == name
            entries[mask] = function(entries[mask])
    return result
