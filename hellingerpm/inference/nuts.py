"""NUTS on a compiled log density, by nutpie."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr
from tqdm import tqdm

from hellingerpm.numerics.blocks import acquire_cores
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.parallel import Seed

# The keywords that `sample_nuts` supports. Any other keyword requires `pymc.sample`.
DIRECT_SAMPLER_KEYWORDS = {
    "draws", "tune", "chains", "cores", "random_seed", "progressbar", "target_accept",
}  # fmt: skip


def sample_nuts(
    logp_and_gradient: Callable[[Array], Any],
    dimension: int,
    *,
    draws: int,
    tune: int,
    chains: int,
    cores: int | None,
    random_seed: Seed,
    progressbar: bool,
    **settings: Any,
) -> tuple[Array, xr.Dataset]:
    """Run NUTS; `logp_and_gradient` takes a vector of length `dimension`."""
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    logp_and_gradient(np.zeros(dimension))

    def evaluate_density(whitened: Array) -> tuple[float, Array]:
        logp, gradient = logp_and_gradient(whitened.copy())
        return float(logp), gradient

    model = from_pyfunc(
        dimension,
        lambda: evaluate_density,
        lambda *seeds: lambda whitened: {"whitened": whitened.copy()},
        [np.dtype("float64")],
        [(dimension,)],
        ["whitened"],
        make_initial_point_fn=lambda seed: np.random.default_rng(seed).uniform(-1, 1, dimension),
    )
    iteration_count = chains * (tune + draws)
    progress_bar = tqdm(
        total=iteration_count, desc="sampling", delay=1.0, leave=False, disable=not progressbar
    )
    with progress_bar, acquire_cores():
        tree = nutpie.sample(
            model,
            draws=draws,
            tune=max(tune, 1),
            chains=chains,
            cores=cores,
            seed=int(np.random.default_rng(random_seed).integers(2**31)),
            save_warmup=False,
            progress_bar=False,
            progress_callback=lambda all_chains: progress_bar.update(
                sum(chain.finished_draws for chain in all_chains) - progress_bar.n
            ),
            **settings,
        )
    if (
        "posterior" not in tree.children
        or tree.posterior.sizes["draw"] < draws
        or tree.posterior["whitened"].isnull().any()
    ):
        # nutpie catches KeyboardInterrupt and returns a partial trace.
        raise KeyboardInterrupt
    return tree.posterior["whitened"].values, tree.sample_stats.to_dataset()
