"""The model: data, a likelihood and priors."""

import sys
from collections import ChainMap
from collections.abc import Mapping
from typing import Any, Self

import pymc as pm
import xarray as xr

from hellingerpm.data.cluster_labels import split_cluster_variables
from hellingerpm.data.response_levels import (
    attach_levels,
    encode_formula_response,
    encode_vector_response,
)
from hellingerpm.data.rows import (
    ModelData,
    add_column_dispersion,
    read_array_data,
    read_formula_data,
    read_sample_data,
)
from hellingerpm.families.catalog import get_response_kind, resolve_family
from hellingerpm.families.family import Family
from hellingerpm.large_models import is_dask_collection, specify_large_arrays, specify_large_formula
from hellingerpm.methods import fit_problem
from hellingerpm.mixed.bambi_models import build_bambi_backend, refuse_bambi_backend
from hellingerpm.mixed.syntax import has_group_terms
from hellingerpm.multivariate.specification import MultivariateSpecification
from hellingerpm.numerics.interrupts import record_interrupts
from hellingerpm.numerics.parallel import Seed
from hellingerpm.numerics.seeds import make_generator
from hellingerpm.numerics.validation import check_choice, check_positive
from hellingerpm.pymc_models.specification import PyMCSpecification
from hellingerpm.regression.specification import RegressionSpecification
from hellingerpm.results.analysis.draws_methods import DrawsAnalysis
from hellingerpm.results.fit import Fit
from hellingerpm.results.predictive import draw_posterior_predictive, draw_prior_predictive
from hellingerpm.results.report import Report
from hellingerpm.results.specification import Specification
from hellingerpm.results.trees import get_posterior


class Model(DrawsAnalysis):
    """A regression or a mixed model, given by a formula.

    See `from_arrays`, `from_sample` and `from_pymc` for the other kinds of model.

    Parameters
    ----------
    formula : str
        Such as ``"y ~ x + C(group) + np.log(z)"``. Put backticks around names with spaces.
        Terms such as ``(1 + x | group)`` add random effects, in the syntax of lme4.
    data : pandas or Polars DataFrame, xarray.Dataset or dict
        Rows with missing values are dropped with a warning. Dates count in seconds since 1970.
        A Dask DataFrame stays in its partitions; it takes the normal family and no other keyword.
    family : str, default "normal"
        The distribution of the response; docs/families.md lists them. Under "bernoulli" and
        "cumulative", the response may be a column of categories.
    link : {"identity", "log", "sqrt", "logit", "probit", "cloglog"}, optional
        By default log for positive and count families, and logit for proportions and categories.
    sigma : float, vector or column name, optional
        The known error standard deviation of the normal family.
    freq_weights : vector or column name, optional
        How many times each row was observed. Rows of weight zero are excluded.
    priors : dict, optional
        Distributions such as ``pm.Normal.dist(0, 1)``, in the data's units, by the name of a term,
        of another parameter, or "coef" for all terms. The repr shows the defaults.
    offset : float, vector or column name, optional
        Added to the linear predictor.
    trials : int, vector or column name, optional
        The number of trials, for the binomial family.
    precision_weights : vector or column name, optional
        Positive numbers that are inversely proportional to the rows' variances. The reported
        dispersion is that of a row whose weight is their geometric mean.
    sampling_weights : vector or column name, optional
        Positive numbers that are inversely proportional to the rows' probabilities of selection.
    dispersion_formula : str, optional
        Such as ``"~ np.log(x)"``: a linear model of the log of the family's dispersion parameter,
        reported as `dispersion_coef`. Without one, the Hellinger fit of a location-scale family
        allows for strongly unequal variances by itself; ``"~ 1"`` holds the dispersion constant.
    cluster : column name or vector, or a list of two, optional
        Labels of groups within which rows may be correlated. Standard errors, intervals, tests,
        bootstraps and the posterior allow for that; the estimates do not change.
    hac_lags : int, optional
        The rows are in time order, and may be autocorrelated. Standard errors are Newey and West's
        with this many lags, and bootstraps resample blocks of rows.
    absorb : column name or list of them, optional
        Factors with any number of levels, whose effects replace the intercept and are reported as
        `Fit.absorbed_effects`. For the normal family; it combines only with `cluster`.

    Examples
    --------
    >>> model = Model("log_light ~ log_Te", load_data("stars"))
    >>> fit = model.fit()
    >>> posterior = model.sample(random_seed=1)
    """

    def __init__(
        self,
        formula: str,
        data: Any,
        family: Any = "normal",
        sigma: Any = None,
        freq_weights: Any = None,
        priors: Mapping[str, Any] | None = None,
        *,
        link: str | None = None,
        offset: Any = None,
        trials: Any = None,
        precision_weights: Any = None,
        sampling_weights: Any = None,
        dispersion_formula: str | None = None,
        cluster: Any = None,
        hac_lags: int | None = None,
        absorb: Any = None,
        _context: Mapping[str, Any] | None = None,
    ) -> None:
        caller = sys._getframe(1)
        row_values = _drop_none(
            sigma=sigma,
            freq_weights=freq_weights,
            offset=offset,
            trials=trials,
            precision_weights=precision_weights,
            sampling_weights=sampling_weights,
        ) | split_cluster_variables(cluster)
        context = ChainMap(caller.f_locals, caller.f_globals) if _context is None else _context
        self.specification: Specification
        if absorb is not None or is_dask_collection(data):
            keywords = row_values | _drop_none(
                priors=priors, link=link, dispersion_formula=dispersion_formula, hac_lags=hac_lags
            )
            self.specification = specify_large_formula(
                formula, data, context, family, keywords, absorb
            )
            return
        data, levels = encode_formula_response(formula, data, get_response_kind(family))
        if has_group_terms(formula):
            for name in row_values.keys() & {"precision_weights", "sampling_weights"}:
                raise ValueError(f"A formula with group terms takes no {name}.")
            if dispersion_formula is not None:
                raise ValueError("A formula with group terms takes no dispersion_formula.")
            if cluster is not None or hac_lags is not None:
                raise ValueError(
                    "A formula with group terms takes neither cluster nor hac_lags: its random "
                    "effects already model the correlation between rows."
                )
            # Imported on first use, because it loads formulaic.
            from hellingerpm.mixed.groupings import read_mixed_data
            from hellingerpm.mixed.specification import MixedSpecification

            model_data, groupings, factors = read_mixed_data(formula, data, context, row_values)
            fixed = RegressionSpecification(
                *_bind_family(model_data, levels, family, link), row_values, None, fit_problem
            )
            self.specification = MixedSpecification(fixed, groupings, factors, priors)
        else:
            model_data = read_formula_data(formula, data, context, row_values, dispersion_formula)
            self.specification = RegressionSpecification(
                *_bind_family(model_data, levels, family, link),
                row_values,
                priors,
                fit_problem,
                hac_lags=hac_lags,
            )

    @classmethod
    def from_arrays(
        cls,
        X: Any,
        y: Any,
        family: Any = "normal",
        sigma: Any = None,
        freq_weights: Any = None,
        priors: Mapping[str, Any] | None = None,
        *,
        link: str | None = None,
        offset: Any = None,
        trials: Any = None,
        precision_weights: Any = None,
        sampling_weights: Any = None,
        dispersion_formula: str | None = None,
        cluster: Any = None,
        hac_lags: int | None = None,
    ) -> Self:
        """Build a regression from a design matrix.

        Parameters
        ----------
        X : array or DataFrame of shape (rows, columns)
            Used as given: no intercept is added. Unnamed columns are called x0, x1 and so on.
            A Dask array or DataFrame stays in its partitions, as for `Model`.
        y : vector
            The response.
        dispersion_formula : str, optional
            As for `Model`, in the names of the columns of `X`.
        family, link, sigma, freq_weights, priors, offset, trials, cluster, hac_lags
            As for `Model`.
        precision_weights, sampling_weights
            As for `Model`.

        Returns
        -------
        Model
        """
        row_values = _drop_none(
            sigma=sigma,
            freq_weights=freq_weights,
            offset=offset,
            trials=trials,
            precision_weights=precision_weights,
            sampling_weights=sampling_weights,
        ) | split_cluster_variables(cluster)
        if is_dask_collection(X):
            keywords = row_values | _drop_none(
                priors=priors, link=link, dispersion_formula=dispersion_formula, hac_lags=hac_lags
            )
            return cls._from_specification(specify_large_arrays(X, y, family, keywords))
        y, levels = encode_vector_response(y, get_response_kind(family))
        model_data = add_column_dispersion(read_array_data(X, y, row_values), dispersion_formula)
        return cls._from_specification(
            RegressionSpecification(
                *_bind_family(model_data, levels, family, link),
                row_values,
                priors,
                fit_problem,
                hac_lags=hac_lags,
            )
        )

    @classmethod
    def from_sample(
        cls,
        y: Any,
        family: Any = "normal",
        sigma: Any = None,
        freq_weights: Any = None,
        priors: Mapping[str, Any] | None = None,
        *,
        offset: Any = None,
        trials: Any = None,
        precision_weights: Any = None,
        sampling_weights: Any = None,
        cluster: Any = None,
        hac_lags: int | None = None,
    ) -> Self:
        """Build the model of a sample. Its parameters have PyMC's names, such as `mu` and `sigma`.

        Parameters
        ----------
        y : vector, or array or DataFrame
            The observations. With ``family="mvnormal"``, a column for each variable; the parameters
            are then `mu` and `cov`, and a fit has robust `distances`.
        family, sigma, freq_weights, priors, offset, trials, cluster, hac_lags
            As for `Model`.
        precision_weights, sampling_weights
            As for `Model`.

        Returns
        -------
        Model
        """
        row_values = _drop_none(
            sigma=sigma,
            freq_weights=freq_weights,
            offset=offset,
            trials=trials,
            precision_weights=precision_weights,
            sampling_weights=sampling_weights,
        ) | split_cluster_variables(cluster)
        if isinstance(family, str) and family == "mvnormal" or family is pm.MvNormal:
            return cls._from_specification(
                MultivariateSpecification(y, row_values, priors, hac_lags)
            )
        y, levels = encode_vector_response(y, get_response_kind(family))
        return cls._from_specification(
            RegressionSpecification(
                *_bind_family(read_sample_data(y, row_values), levels, family, None),
                row_values,
                priors,
                fit_problem,
                is_sample=True,
                hac_lags=hac_lags,
            )
        )

    @classmethod
    def from_pymc(
        cls, model: pm.Model, *, cluster: Any = None, hac_lags: int | None = None
    ) -> Self:
        """Make a PyMC model robust. The model is copied with its current data, and never changed.

        Parameters
        ----------
        model : pymc.Model
            Its free variables must be continuous. Each observed variable needs a univariate
            distribution with a CDF.
        cluster : array or str, or a list of two, optional
            Each row's cluster label, or the name of the `pm.Data` that holds them. Standard
            errors, the bootstrap and the posterior then allow for correlation within clusters.
        hac_lags : int, optional
            The rows are in time order, and may be correlated up to this lag. Neither keyword
            applies to a model with random effects.

        Returns
        -------
        Model
            Its methods are "hellinger" and "mle", and results use the model's own names and
            coordinates. To predict, pass new values of its `pm.Data` as a dict.
        """
        refuse_bambi_backend(model)
        return cls._from_specification(PyMCSpecification(model, cluster, hac_lags))

    @classmethod
    def from_bambi(cls, bambi_model: Any) -> Self:
        """Make a bambi model robust. The model is copied, and never changed.

        Parameters
        ----------
        bambi_model : bambi.Model
            Its default priors are rescaled by medians and MADs. Priors that you set are kept.

        Returns
        -------
        Model
            As from `from_pymc`. Results have bambi's names, and ``bambi_model.predict`` takes the
            draws.
        """
        return cls._from_specification(PyMCSpecification(build_bambi_backend(bambi_model)))

    @classmethod
    def _from_specification(cls, specification: Specification) -> Self:
        model = cls.__new__(cls)
        model.specification = specification
        return model

    def fit(self, method: str = "hellinger", **options: Any) -> Fit:
        """Estimate the parameters. The result is deterministic.

        Parameters
        ----------
        method : str, default "hellinger"
            Minimum Hellinger distance; or "mle", "median", "trimmed", "l1", "huber", "tukey",
            "lms", "lts", "mm", "tls" or "hellinger_tls".
        **options
            Those of the method. For "hellinger":

            density : {"marginal", "pooled", "pointwise"}
                By default marginal for a sample, pointwise for a regression with known `sigma`,
                and otherwise pooled.
            bandwidth : float
                In units of the response, or of normal scores if the family is not normal.
            kernel : {"gaussian", "epanechnikov"}
                Both have a standard deviation of one bandwidth.
            smooth_model : bool, default True
                Whether the model is smoothed with the same kernel as the data.
            optimizer : {"natural", "steepest", "newton"}
                Natural gradient; steepest ascent, with a line search or a fixed `step_size`; or
                natural gradient followed by Newton steps.
            start : dict or xarray.Dataset
                Initial values like `Fit.params`, instead of the high-breakdown estimate.
            tol : float
                Stop when a step is shorter than this many standard errors.
            max_iter : int
                The maximum number of iterations.

            For the others:

            reml : bool
                For "mle" in a mixed model: whether to maximize the restricted likelihood. By
                default True for the normal and lognormal families.
            trim : float, default 0.1
                The fraction that "trimmed" removes from each tail.
            k, c, tuning : float
                The constants of "huber" (1.345), "tukey" (4.685) and "mm" (4.685).
            quantile : int or float
                The number or fraction of rows that "lms" and "lts" keep. By default about half.
            variance_ratio : float or vector, default 1
                For "tls" and "hellinger_tls": the error variance of the response over that of the
                predictors, or of each. Infinity marks a predictor with no error.
            weights : vector
                For "tls": each row's inverse error variance, up to a factor.
            predictor_sd, error_correlation : float, vector or dict of them by term
                For "tls" and "hellinger_tls" in a model with `sigma` (York's problem): each row's
                error standard deviation of a predictor, and its correlation with the response's.

        Returns
        -------
        Fit
        """
        fit_class = self.specification.fit_class or Fit
        with record_interrupts():
            solution = self.specification.solve(method, **options)
        return fit_class(self.specification, solution, method, plot_fit, options)

    def sample(
        self,
        draws: int = 1000,
        chains: int = 4,
        likelihood: str = "hellinger",
        random_seed: Seed = None,
        *,
        calibrate: bool = True,
        progressbar: bool = True,
        **options: Any,
    ) -> xr.DataTree:
        """Draw from the posterior, by nutpie's NUTS.

        A model of 1,000 rows or more uses independence Metropolis where that is faster.
        Passing `tune` or `target_accept` selects NUTS.

        Parameters
        ----------
        draws, chains : int
            The number of draws in each chain, and of chains.
        likelihood : {"hellinger", "standard", "student_t"}
            The Hellinger pseudo-likelihood; the family's ordinary likelihood; or Student-t errors
            with ``nu ~ Gamma(2, 0.1)`` instead of normal ones.
        random_seed : int, sequence of int, Generator or RandomState, optional
        calibrate : bool, default True
            Whether to give the likelihood the uncertainty of the fit's sandwich, which allows for
            unequal variances, clusters and weights. The priors are unchanged. The ordinary
            likelihoods are calibrated only with `cluster`, `hac_lags` or `sampling_weights`.
        progressbar : bool, default True
            Whether to show the progress, and the number of rejected rows.
        **options
            Other keywords of `pymc.sample`. None for `tune` or `target_accept` is the default.

        Returns
        -------
        xarray.DataTree
            Its `posterior` group names the variables as `Fit.params` does. A Hellinger posterior
            has each row's `weight` and `outlier` in `robustness`. The others have
            `log_likelihood`, up to 40 million values.
        """
        return self.specification.sample(
            likelihood, calibrate=calibrate, draws=draws, chains=chains, random_seed=random_seed,
            progressbar=progressbar, **options,
        )  # fmt: skip

    def to_pymc(self, likelihood: str = "hellinger", *, calibrate: bool = True) -> pm.Model:
        """Return a new PyMC model, to extend or to sample with PyMC's own functions.

        Its chains start at the fit. Its observed variable keeps the ordinary distribution, so
        predictive draws and pointwise log-likelihoods are the ordinary ones. The latter are
        multiplied by any `freq_weights`.

        Parameters
        ----------
        likelihood : {"hellinger", "standard", "student_t"}
        calibrate : bool, default True
            As for `sample`.

        Returns
        -------
        pymc.Model
        """
        return self.specification.to_pymc(likelihood, calibrate)

    def predict(
        self,
        tree: xr.DataTree,
        data: Any = None,
        kind: str = "mean",
        random_seed: Seed = None,
        **row_values: Any,
    ) -> xr.DataArray:
        """Predict from each posterior or bootstrap draw.

        Parameters
        ----------
        tree : xarray.DataTree
            From `sample` or `Fit.bootstrap`.
        data : optional
            New rows, in the form that the model was given. By default the fitted rows.
        kind : {"mean", "response"}
            The expected response, or a random new one.
        random_seed : int, sequence of int, Generator or RandomState, optional
        **row_values
            `offset`, `sigma`, `trials` or `precision_weights` of the new rows, if given as vectors.

        Returns
        -------
        xarray.DataArray
            Over `chain`, `draw` and `obs`.
        """
        check_choice("kind", kind, ("mean", "response"))
        return self.specification.predict_draws(
            get_posterior(tree), data, kind, make_generator(random_seed), **row_values
        )

    def sample_posterior_predictive(
        self, tree: xr.DataTree, data: Any = None, random_seed: Seed = None, **row_values: Any
    ) -> xr.DataTree:
        """Draw a new response for each row from each posterior or bootstrap draw.

        The responses come from the model itself, so they contain no outliers.

        Parameters
        ----------
        tree : xarray.DataTree
            From `sample` or `Fit.bootstrap`. It is not changed.
        data, random_seed, **row_values
            As for `predict`.

        Returns
        -------
        xarray.DataTree
            The tree with a `posterior_predictive` group, for ``arviz.plot_ppc_dist`` and similar
            plots; or with a `predictions` group if there are new `data`. A fitted row is repeated
            by its frequency weight, there and in `observed_data`.
        """
        return draw_posterior_predictive(
            self.specification, tree, data, make_generator(random_seed), **row_values
        )

    def sample_prior_predictive(self, draws: int = 500, random_seed: Seed = None) -> xr.DataTree:
        """Draw parameters from the priors, and a new response for each row from each draw.

        Parameters
        ----------
        draws : int, default 500
        random_seed : int, sequence of int, Generator or RandomState, optional

        Returns
        -------
        xarray.DataTree
            With the groups `prior`, `prior_predictive` and `observed_data`.
        """
        check_positive("draws", draws, integer=True)
        return draw_prior_predictive(self.specification, draws, make_generator(random_seed))

    def _build_report(self) -> Report:
        priors = [[name, text] for name, text in self.specification.describe_priors().items()]
        return Report("hellingerpm model", self.specification.describe(), [["", "prior"], *priors])

    def __repr__(self) -> str:
        return str(self._build_report())

    def _repr_html_(self) -> str:
        return self._build_report()._repr_html_()


def plot_fit(fit: Fit, kind: str | None, ax: Any, **options: Any) -> Any:
    """Call `hellingerpm.plots.plot`, imported on first use because Matplotlib loads slowly."""
    from hellingerpm.plots import plot

    return plot(fit, kind, ax, **options)


def _drop_none(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _bind_family(
    rows: ModelData, levels: list[Any], family: Any, link: str | None
) -> tuple[ModelData, Family]:
    """Return the data with the levels of a categorical response, and the family that they have."""
    rows = attach_levels(rows, levels, get_response_kind(family))
    return rows, resolve_family(family, link, len(rows.response_levels))
