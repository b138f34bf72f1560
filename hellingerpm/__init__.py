"""Robust statistics by minimum Hellinger distance."""

from importlib import import_module
from typing import Any

from hellingerpm.numerics.disk_cache import import_pytensor

import_pytensor()

from hellingerpm import losses
from hellingerpm.datasets import load_data
from hellingerpm.families.mixtures import mixture
from hellingerpm.model import Model
from hellingerpm.pymc_models.hellinger_term import Hellinger
from hellingerpm.reporting.loading import load_fit
from hellingerpm.reporting.model_comparison import compare_models
from hellingerpm.reporting.tables import format_table
from hellingerpm.results.comparison import compare
from hellingerpm.results.fit import ConvergenceWarning, Fit
from hellingerpm.results.hypotheses import WaldTest
from hellingerpm.results.resampling import Resample, bootstrap_interval

__version__ = "0.2.0"
__all__ = [
    "ConvergenceWarning",
    "Fit",
    "Hellinger",
    "Model",
    "Resample",
    "WaldTest",
    "bootstrap_interval",
    "compare",
    "compare_models",
    "format_table",
    "load_data",
    "load_fit",
    "mixture",
    "losses",
]

# These need Matplotlib or an optional package, so they load on first use.
_LAZY_MODULES = ("grid", "plots", "robustness")
_LAZY_NAMES = {"plot_compare": "plots", "HellingerRegressor": "sklearn"}
_LAZY_NAMES |= {"fit_groups": "batch.groups", "fit_responses": "batch.responses"}
_LAZY_NAMES |= dict.fromkeys(("affinity", "hellinger_distance", "goodness_of_fit"), "measures")
_LAZY_NAMES |= dict.fromkeys(("score", "fisher_matrix", "fisher_rao_distance"), "measures")


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return import_module(f"{__name__}.{name}")
    if name in _LAZY_NAMES:
        return getattr(import_module(f"{__name__}.{_LAZY_NAMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_LAZY_MODULES, *_LAZY_NAMES])
