"""State estimation, and its result."""

from concurrent.futures import Executor
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from hellingerpm.grid.consistency_checks import run_consistency_checks
from hellingerpm.grid.networks.tables import format_label_list
from hellingerpm.grid.solution import GridSolution
from hellingerpm.grid.specification import GridSpecification, build_specification, select_references
from hellingerpm.model import plot_fit
from hellingerpm.numerics.parallel import Seed
from hellingerpm.numerics.validation import (
    check_choice,
    warn_user,
)
from hellingerpm.results.fit import Fit
from hellingerpm.results.report import Report
from hellingerpm.results.resampling import Statistic
from hellingerpm.results.trees import assign_storable_labels, get_posterior

# The posterior is whitened, so NUTS needs little adaptation. 0.8 is PyMC's default.


def estimate(
    net: Any,
    meters: Any = None,
    *,
    model: str = "ac",
    method: str = "hellinger",
    shunts: str = "auto",
    **options: Any,
) -> GridFit:
    """Estimate a network's bus voltages from measurements that may contain gross errors.

    Parameters
    ----------
    net : pandapower net or Network
        It is left unchanged.
    meters : table, optional
        Columns ``measurement_type`` ("v", "va", "p", "q" or "i"), ``element_type``, ``element``,
        ``side`` (for a branch), ``value`` and ``std_dev``. By default ``net.measurement``.
    model : {"ac", "dc"}
        The DC model uses only the meters of active power and of angle.
    method : {"hellinger", "mle", "lnr", "l1", "lms"}
        Minimum Hellinger distance; weighted least squares; the largest normalized
        residual test; least absolute value; least median of squares.
    shunts : {"auto", "network", "load"}
        Whether an injection meter leaves out the shunt at its bus, as pandapower's estimator
        assumes, or counts it, as pandapower's ``res_bus`` does. By default it is detected.
    **options
        ``tol`` (in standard errors) and ``max_iter`` of the last fit; ``threshold`` for "lnr", by
        default 3; ``quantile`` for "lms".

    Returns
    -------
    GridFit
        With `va_degree` and `vm_pu` over `bus`, and one `obs` for each meter.

    Raises
    ------
    ValueError
        If the meters do not determine every bus. The message names the buses.
    """
    specification = select_references(build_specification(net, meters, model, shunts))
    solution = specification.solve(method, **options)
    for message in run_consistency_checks(specification, solution):
        warn_user(message)
    return GridFit(specification, solution, method, plot_fit)


class GridFit(Fit):
    """A `Fit` of a power network, with a verdict on each meter."""

    specification: GridSpecification
    solution: GridSolution

    @cached_property
    def verdicts(self) -> xr.DataArray:
        """The classification of each meter.

        "good" and "bad" are accepted and rejected. "ambiguous" is either, where an alternative
        subset has nearly the same cost. "weak" is accepted, with a minimal detectable error above
        20 sigma. "critical" has no redundancy. "unused" does not enter the model.
        """
        return self._over_rows(self.solution.classify_meters(), "verdict")

    @cached_property
    def ambiguous(self) -> xr.DataArray:
        """Whether an alternative subset of nearly the same cost changes each bus's state."""
        buses = {"bus": self.specification.network.buses}
        mask = self.solution.mapping.get_bus_mask(self.solution.ambiguity.states)
        return xr.DataArray(mask, buses, "bus", name="ambiguous")

    @property
    def meters(self) -> pd.DataFrame:
        """The table of meters, with four more columns.

        `fitted` is the estimated reading. `normalised_residual` is the distance from what the other
        accepted meters predict, in standard deviations. `detectable_error` is the error, in the
        meter's units, at which it would be rejected. `verdict` is from `verdicts`.
        """
        solution, broadcast_to_meters = self.solution, self.solution.mapping.broadcast_to_meters
        return self.specification.meters.table.assign(
            fitted=self.fitted.values,
            normalised_residual=broadcast_to_meters(solution.normalized_residuals),
            detectable_error=broadcast_to_meters(
                solution.compute_detectable_errors() * solution.equations.sigma
            ),
            verdict=self.verdicts.values,
        )

    def summary(self, prob: float = 0.95) -> Report:
        """Return the state with its intervals, the rejected meters and the ambiguous buses."""
        title, facts, table, notes = super().summary(prob).parts
        notes = [*run_consistency_checks(self.specification, self.solution), *notes]
        counts = zip(*np.unique(self.verdicts.values, return_counts=True))
        facts = {**facts, "Verdicts": ", ".join(f"{count:,} {name}" for name, count in counts)}
        if len(buses := self.specification.network.buses[self.ambiguous.values]):
            facts["Ambiguous"] = f"buses {format_label_list(buses)}"
            notes = [
                *notes,
                "At the ambiguous buses, another subset of accepted meters gives a different state "
                "at nearly the same cost. The intervals are conditional on this subset.",
            ]
        return Report(title, facts, table, notes)

    def to_datatree(self, prob: float = 0.95) -> xr.DataTree:
        """Return the tree of `Fit.to_datatree`, with the verdicts and the ambiguous buses too."""
        tree = super().to_datatree(prob)
        tree["rows"]["verdict"] = self.verdicts.variable.copy()
        tree["buses"] = assign_storable_labels(self.ambiguous.copy().to_dataset())
        return tree

    def bootstrap(
        self,
        draws: int = 2000,
        kind: str = "parametric",
        random_seed: Seed = None,
        *,
        statistic: Statistic | None = None,
        bca: bool | None = None,
        executor: Executor | None = None,
        progressbar: bool = True,
    ) -> xr.DataTree:
        """Refit to redrawn readings; the arguments are those of `Fit.bootstrap`.

        The default kind is "parametric", since meters are placed by design and their noise is
        known. Unambiguous verdicts are fixed. Ambiguous ones are resampled, so the draws at an
        ambiguous bus cover each alternative state.
        """
        self.require_converged()
        if (
            unobservable := self.solution.mapping.get_bus_mask(
                self.solution.ambiguity.unobservable_states
            )
        ).any():
            buses = format_label_list(self.specification.network.buses[unobservable])
            warn_user(f"The accepted meters leave buses {buses} unobservable: ignore their draws.")
        return super().bootstrap(
            draws, kind, random_seed, statistic=statistic, bca=bca, executor=executor,
            progressbar=progressbar,
        )  # fmt: skip

    def predict_draws(
        self, tree: xr.DataTree, data: Any = None, kind: str = "mean", random_seed: Seed = None
    ) -> xr.DataArray:
        """Return the predicted measurements at each draw of the state, as `Model.predict` does.

        Parameters
        ----------
        tree : xarray.DataTree
            From `sample` or `bootstrap`.
        data : table, optional
            Meters, real or virtual, which need no ``value``. By default those of the fit.
        kind : {"mean", "response"}
            Without or with the meters' noise.
        random_seed : int or numpy.random.Generator, optional

        Returns
        -------
        xarray.DataArray
            Over `chain`, `draw` and `obs`.
        """
        return self.specification.predict_draws(get_posterior(tree), data, kind, random_seed)

    def sample(
        self,
        draws: int = 1000,
        chains: int = 4,
        likelihood: str = "hellinger",
        random_seed: Seed = None,
        *,
        tune: int | None = None,
        target_accept: float | None = None,
        progressbar: bool = True,
    ) -> xr.DataTree:
        """Draw from the posterior of a network of at most 300 buses.

        Parameters
        ----------
        draws, chains : int
            The number of draws in each chain, and of chains.
        likelihood : {"hellinger", "standard"}
            The pointwise Hellinger pseudo-likelihood, or the normal likelihood of every meter.
        random_seed : int or numpy.random.Generator, optional
        tune, target_accept, progressbar
            As in `pymc.sample`, with defaults of 200 and 0.8. For its other keywords, sample the
            model from `to_pymc`.

        Returns
        -------
        xarray.DataTree
            Its `posterior` group has `va_degree` and `vm_pu`.
        """
        return self.specification.sample(
            likelihood, draws=draws, chains=chains, random_seed=random_seed, tune=tune,
            target_accept=target_accept, progressbar=progressbar,
        )  # fmt: skip

    def to_pymc(self, likelihood: str = "hellinger") -> pm.Model:
        """Return a new PyMC model of the posterior that `sample` draws from."""
        return self.specification.to_pymc(likelihood)

    def plot(self, kind: str | None = None, ax: Any = None, **options: Any) -> Any:
        """Draw the network with its suspect meters, or with ``kind="weights"`` the weights.

        Parameters
        ----------
        kind : {"network", "weights"}, optional
        ax : matplotlib.axes.Axes, optional
        **options
            For the network, ``positions``: ``{bus: (x, y)}``. By default a pandapower net's own
            coordinates, or else a layout by distance along the branches.

        Returns
        -------
        matplotlib.axes.Axes
        """
        check_choice("kind", kind or "network", ("network", "weights"))
        if kind == "weights":
            return super().plot(kind, ax, **options)
        from hellingerpm.grid.plots.one_line_diagram import plot_network

        self.require_converged()
        network, meters = self.specification.network, self.specification.meters
        return plot_network(
            network, meters, self.verdicts.values, self.ambiguous.values, ax, **options
        )
