"""Time each feature beside its fastest peer, on the same data, and check each answer."""

from importlib import import_module

from report import run_parts

MODULES = (
    "hellinger",
    "interface",
    "posterior",
    "pymc_models",
    "multivariate",
    "baselines",
    "studies",
    "grid",
)
PARTS = {
    name: part
    for module in MODULES
    for name, part in import_module(f"timings.{module}").PARTS.items()
}

if __name__ == "__main__":
    run_parts(__doc__, PARTS)
