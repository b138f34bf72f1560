"""One free PyMC variable from several priors, or from a function of them.

`pymc.sample_posterior_predictive` redraws from the prior every free variable that a tree lacks, so
a reported parameter must be a free variable, and not a deterministic of its entries.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pymc.distributions.shape_utils import change_dist_size
from pymc.logprob.transforms import Transform
from pytensor.tensor import TensorVariable

from hellingerpm.inference.pymc_terms import (
    WhiteningTransform,
    build_whitening_transform,
)
from hellingerpm.numerics.compilation import Array


class Bijection(NamedTuple):
    """The map from the vector of entries to the variable, and its inverse."""

    forward: Callable[[Any], TensorVariable]
    inverse: Callable[[Any], TensorVariable]


IDENTITY = Bijection(pt.as_tensor, pt.as_tensor)
# From the log odds against the first component to the weights of all components.
SOFTMAX = Bijection(
    lambda log_odds: pt.special.softmax(pt.concatenate([pt.zeros(1), log_odds]), axis=-1),
    lambda weights: pt.log(weights[1:] / weights[0]),
)


@dataclass(eq=False)
class _StackedTransform(Transform):
    """Each entry's own transform. The Jacobian omits `bijection`, as the log density does."""

    parts: Sequence[tuple[Transform, slice]]
    bijection: Bijection
    ndim_supp = 1

    def forward(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        entries = self.bijection.inverse(value)
        return pt.concatenate([part.forward(entries[block]) for part, block in self.parts])

    def backward(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        entries = [part.backward(value[block]) for part, block in self.parts]
        return self.bijection.forward(pt.concatenate(entries))

    def log_jac_det(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        return pt.add(*(part.log_jac_det(value[block]) for part, block in self.parts))


def add_stacked_variable(
    name: str,
    priors: Sequence[TensorVariable],
    start: Array,
    covariance_factor: Array,
    dims: tuple[str, ...],
    bijection: Bijection = IDENTITY,
) -> TensorVariable:
    """Add the vector ``bijection.forward(entries)``, whose entries are the concatenated `priors`.

    Each prior is a scalar or a vector of independent scalars. `start` and `covariance_factor`
    describe the entries, as in `add_initialized_variable`.
    """
    stops = list(accumulate(prior.type.shape[0] if prior.ndim else 1 for prior in priors))
    blocks = list(zip(priors, map(slice, [0, *stops], stops)))
    start = pt.concatenate(
        [
            pt.switch(pt.isfinite(pm.logp(prior, start[block])), start[block], support_point(prior))
            for prior, block in blocks
        ]
    ).eval(mode="FAST_COMPILE")
    errors = np.linalg.norm(covariance_factor, axis=1)
    parts = [
        (build_whitening_transform(prior, start[block], np.diag(errors[block])), block)
        for prior, block in blocks
    ]

    def build_dist(size: Any) -> TensorVariable:
        copies = [pt.atleast_1d(change_dist_size(prior, (), expand=True)) for prior in priors]
        return bijection.forward(pt.concatenate(copies))

    def build_logp(value: TensorVariable) -> TensorVariable:
        entries = bijection.inverse(value)
        return pt.add(*(pm.logp(prior, entries[block]).sum() for prior, block in blocks))

    return pm.CustomDist(
        name,
        dist=build_dist,
        logp=build_logp,
        support_point=lambda variable, size: bijection.forward(pt.as_tensor(start)),
        signature="->(p)",
        default_transform=WhiteningTransform(
            _StackedTransform(parts, bijection),
            [],
            np.zeros(start.size),
            covariance_factor / errors[:, None],
        ),
        dims=dims,
    )


def compute_conditional_factor(columns: Array) -> Array:
    """Return a square root of some parameters' covariance, given the other parameters.

    `columns` are theirs in the inverse of the joint covariance factor; a vector for one scalar.
    """
    if columns.ndim == 1:
        return np.asarray(1 / np.linalg.norm(columns))
    return np.linalg.inv(np.linalg.qr(columns, mode="r"))
