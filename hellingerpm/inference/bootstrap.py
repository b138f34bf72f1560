"""The pairs, residual, parametric and Bayesian bootstraps of any solution."""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from copy import deepcopy
from functools import partial
from itertools import repeat
from numbers import Integral
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.parallel import Seed, run_chunks, split_into_chunks

BOOTSTRAP_KINDS = ("pairs", "residual", "parametric", "bayesian")
MAX_DRAWS = 1_000_000
# The maximum number of float64 values in a result: 800 MB.
MAX_VALUES = 100_000_000
# Residual and parametric resamples hold one row for each observation.
MAX_EXPANDED_ROWS = 20_000_000
# The array size of a chunk, small enough for the processor's cache.
_CHUNK_ELEMENT_COUNT = 60_000
_MAX_CHUNK_SIZE = 250


class Refittable(Protocol):
    """The part of a `Solution` that a bootstrap uses."""

    values: Array
    counts: Array

    def refit_resampled(
        self, kind: str, rng: np.random.Generator, replicate_count: int
    ) -> tuple[Array, Array]:
        """Refit to `replicate_count` resamples of the rows, and return their counts too."""

    def refit_simulated(self, kind: str, rng: np.random.Generator, replicate_count: int) -> Array:
        """Refit to `replicate_count` simulated response vectors."""


@runtime_checkable
class SupportsSimulation(Protocol):
    """A solution that can return the data that `refit_simulated` fits."""

    def simulate_data(
        self, kind: str, rng: np.random.Generator, replicate_count: int
    ) -> tuple[Array, Array]:
        """Return the working design matrices (or one shared matrix) and the responses."""


class BootstrapReplicate(NamedTuple):
    """One refit's parameters, and the parts of its data that differ from the original."""

    values: Array
    counts: Array | None = None
    columns: Array | None = None
    y: Array | None = None


def run_bootstrap(
    solution: Refittable,
    draws: int,
    kind: str,
    *,
    random_seed: Seed,
    executor: Executor | None = None,
    progressbar: bool = True,
    correct: Callable[[Array], Array] = np.asarray,
    measure: Callable[[BootstrapReplicate], Array] | None = None,
    measured: int = 0,
) -> Array:
    """Return the parameters of `draws` refits, one per row, with NaN where a refit failed.

    `correct` is applied to the parameters. If `measure` is given, each row is instead its result
    for the replicate. `measured` is the length of such a row, for the limit on `draws`.
    """
    if kind not in BOOTSTRAP_KINDS:
        raise ValueError(
            f"kind must be one of {', '.join(map(repr, BOOTSTRAP_KINDS))}; got {kind!r}."
        )
    if not isinstance(draws, Integral) or isinstance(draws, bool):
        raise TypeError(f"draws must be an integer; got {draws!r}.")
    max_draws = min(MAX_DRAWS, MAX_VALUES // max(solution.values.size, measured))
    if not 1 <= draws <= max_draws:
        raise ValueError(
            f"draws must be between 1 and {max_draws:,} for this model; got {draws:,}."
        )
    chunks = run_chunks(
        partial(_refit_chunk, solution, kind, correct, measure),
        split_into_chunks(int(draws), compute_chunk_size(solution.counts)),
        random_seed=random_seed,
        executor=executor,
        progressbar=progressbar,
        label="bootstrap",
    )
    return np.concatenate(chunks)


def compute_chunk_size(counts: Array) -> int:
    """Return the number of refits in one batch, for data with these row `counts`."""
    return int(np.clip(_CHUNK_ELEMENT_COUNT // counts.size, 1, _MAX_CHUNK_SIZE))


def _refit_chunk(
    solution: Refittable,
    kind: str,
    correct: Callable[[Array], Array],
    measure: Callable[[BootstrapReplicate], Array] | None,
    rng: np.random.Generator,
    replicate_count: int,
) -> Array:
    data: tuple[Iterable, ...] = ()
    if kind in ("pairs", "bayesian"):
        values, counts = solution.refit_resampled(kind, rng, replicate_count)
        data = (counts,)
    else:
        if measure is not None and isinstance(solution, SupportsSimulation):
            # A copy of the generator reproduces the data that `refit_simulated` draws.
            columns, y = solution.simulate_data(kind, deepcopy(rng), replicate_count)
            data = repeat(None), np.broadcast_to(columns, (replicate_count, *columns.shape[1:])), y
        values = solution.refit_simulated(kind, rng, replicate_count)
    values = correct(values)
    if measure is None:
        return values
    return np.array([measure(BootstrapReplicate(*fields)) for fields in zip(values, *data)])
