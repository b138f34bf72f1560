"""Conversion of a user's `random_seed` to a generator."""

from copy import copy

import numpy as np

from hellingerpm.numerics.parallel import Seed


def make_generator(random_seed: Seed) -> np.random.Generator:
    """Return a new generator whose draws and spawned children depend only on `random_seed`.

    A generator or RandomState supplies entropy from its state, and advances: Generator.spawn
    ignores the state, and fails for a RandomState. Call once, in the public function.
    """
    if isinstance(
        random_seed, np.random.Generator | np.random.BitGenerator | np.random.RandomState
    ):
        return np.random.default_rng(np.random.default_rng(random_seed).integers(2**32, size=4))
    # Spawning mutates a SeedSequence.
    return np.random.default_rng(copy(random_seed))
