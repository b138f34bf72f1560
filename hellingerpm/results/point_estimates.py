"""Base classes of model types that have a fit with standard errors, but no draws."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from hellingerpm.estimation.optimizer import OptimizerOptions, OptimizerResult
from hellingerpm.inference.solution import Solution
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.validation import check_positive
from hellingerpm.results.specification import Specification


class PointSpecification(Specification):
    """A model without a posterior. `limitation` is the message of each unsupported call."""

    limitation: str

    def prepare_posterior(self, likelihood: str, calibrate: bool = True) -> NoReturn:
        """Raise a ValueError."""
        raise ValueError(self.limitation)

    def predict_draws(self, draws: Any, data: Any, kind: str, random_seed: Any) -> NoReturn:
        """Raise a ValueError."""
        raise ValueError(self.limitation)

    def build_predictor_table(self) -> NoReturn:
        """Raise a ValueError."""
        raise ValueError(self.limitation)

    def build_draws_distribution(self, draws: Any) -> NoReturn:
        """Raise a ValueError."""
        raise ValueError(self.limitation)


class PointSolution(Solution):
    """An optimizer's result that cannot be refitted to resampled data."""

    def __init__(self, values: Array, result: OptimizerResult, limitation: str) -> None:
        self.values, self.optimizer_result, self.limitation = values, result, limitation
        self.converged, self.n_iter = bool(result.converged[0]), int(result.n_iter[0])

    def compute_affinity(self) -> float:
        """Return the affinity at the last iterate."""
        return float(np.minimum(self.optimizer_result.affinity[0], 1.0))

    def check_bootstrap(self, kind: str) -> NoReturn:
        """Raise a ValueError."""
        raise ValueError(self.limitation)

    def refit_weighted(self, counts: Array) -> NoReturn:
        """Raise a ValueError."""
        raise ValueError(self.limitation)

    def refit_simulated(self, kind: str, rng: Any, replicate_count: int) -> NoReturn:
        """Raise a ValueError."""
        raise ValueError(self.limitation)


def read_optimizer_options(
    defaults: OptimizerOptions, options: Mapping[str, Any]
) -> OptimizerOptions:
    """Return `defaults` with a user's `tol` and `max_iter`, which are the only options."""
    for name, value in options.items():
        if name not in ("tol", "max_iter"):
            raise TypeError(f"This model's fit has no option {name!r}. It takes: tol, max_iter.")
        check_positive(name, value, integer=name == "max_iter")
    return replace(defaults, **options)
