"""The Hellinger regression as a scikit-learn estimator. It needs the extra ``sklearn``."""

from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.sparse import issparse

from hellingerpm.data.design import compute_location_scale, subsample_rows
from hellingerpm.inference.solution import OUTLIER_WEIGHT
from hellingerpm.model import Model
from hellingerpm.numerics.compilation import Array

try:
    from sklearn.base import BaseEstimator, RegressorMixin
    from sklearn.utils.validation import check_array, check_is_fitted, validate_data
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "HellingerRegressor needs scikit-learn. Install hellingerpm with its extra 'sklearn'."
    ) from error

# A column is redundant if its residual on the earlier columns has at most this relative norm.
_COLLINEARITY_TOLERANCE = 1e-9


class HellingerRegressor(RegressorMixin, BaseEstimator):
    """Linear regression by minimum Hellinger distance, robust to outliers in `X` and `y`.

    Pipelines produce rank-deficient designs, which `Model` rejects. Here a column that is constant
    or a linear combination of earlier ones, such as the last of a full set of indicators, gets a
    coefficient of zero. If there are no more distinct rows than remaining coefficients, outliers
    are not identifiable: the fit interpolates the rows, and `fit_` is None.

    Parameters
    ----------
    fit_intercept : bool, default True
    bandwidth : float, optional
        Of the residuals' kernel density, in units of `y`. A larger value rejects fewer rows.
    kernel : {"gaussian", "epanechnikov"}, default "gaussian"
    tol : float, optional
        Stop when a step is shorter than this many standard errors.
    max_iter : int, default 500
        The maximum number of iterations. A fit that needs more gives a `ConvergenceWarning`.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
    intercept_ : float
    scale_ : float
        The standard deviation of the inliers' errors.
    weights_ : ndarray of shape (n_samples,)
        Each row's weight, from 0 to 1.
    outliers_ : ndarray of shape (n_samples,)
        Mask of the rejected rows. A row whose `sample_weight` is zero is not one of them.
    support_ : ndarray of shape (n_features,)
        Mask of the fitted columns.
    fit_ : Fit or None
        The fit itself, for its intervals, summary and plots.
    n_iter_ : int
        The number of points at which the affinity was evaluated; at least 1.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only if `X` has column names that are all strings.

    Examples
    --------
    >>> stars = load_data("stars")
    >>> HellingerRegressor().fit(stars[["log_Te"]], stars["log_light"]).outliers_.sum()
    np.int64(4)
    """

    def __init__(
        self,
        *,
        fit_intercept: bool = True,
        bandwidth: float | None = None,
        kernel: str = "gaussian",
        tol: float | None = None,
        max_iter: int = 500,
    ) -> None:
        self.fit_intercept, self.bandwidth, self.kernel = fit_intercept, bandwidth, kernel
        self.tol, self.max_iter = tol, max_iter

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array, sparse matrix or DataFrame of shape (n_samples, n_features)
            A sparse matrix is made dense.
        y : array of shape (n_samples,)
        sample_weight : array of shape (n_samples,), optional
            Integers are frequency weights, as scikit-learn requires. Other weights are sampling
            weights, whose overall size does not matter. Rows of weight zero are excluded.

        Returns
        -------
        HellingerRegressor
        """
        if not isinstance(self.fit_intercept, bool | np.bool_):
            raise TypeError(f"fit_intercept must be True or False; got {self.fit_intercept!r}.")
        X, y = validate_data(self, X, y, accept_sparse="csr", dtype=np.float64, y_numeric=True)
        weights = _read_sample_weight(sample_weight, len(y))
        row_mask, intercept_count = weights > 0, int(self.fit_intercept)
        dense = X.toarray() if issparse(X) else X
        design, y = (
            np.column_stack([np.ones((len(y), intercept_count)), dense])[row_mask],
            y[row_mask],
        )
        column_mask = _find_independent_columns(design, self.fit_intercept)
        coefficients = np.zeros(column_mask.size)

        self.weights_, self.outliers_ = (
            row_mask.astype(np.float64),
            np.zeros(row_mask.size, dtype=bool),
        )
        if not column_mask.any() or _is_saturated(design[:, column_mask], y):
            coefficients[column_mask] = np.linalg.lstsq(design[:, column_mask], y)[0]
            self.fit_, self.scale_, self.n_iter_ = None, 0.0 if column_mask.any() else np.nan, 1
        else:
            names = getattr(self, "feature_names_in_", [f"x{j}" for j in range(X.shape[1])])
            terms = np.array(["(Intercept)"] * intercept_count + list(names))[column_mask]
            frame = pd.DataFrame(
                design[:, column_mask], np.flatnonzero(row_mask), terms, copy=False
            )
            if (weights % 1).any():
                model = Model.from_arrays(frame, y, sampling_weights=weights[row_mask])
            else:
                model = Model.from_arrays(frame, y, freq_weights=weights[row_mask])
            options = {k: v for k, v in self.get_params().items() if k != "fit_intercept"}
            self.fit_ = model.fit(**options)
            solution = self.fit_.solution
            coefficients[column_mask], self.scale_ = (
                solution.values[:-1],
                float(solution.values[-1]),
            )
            self.weights_[row_mask], self.n_iter_ = solution.compute_weights(), solution.n_iter + 1
            self.outliers_[row_mask] = self.weights_[row_mask] < OUTLIER_WEIGHT
        self.coef_, self.support_ = coefficients[intercept_count:], column_mask[intercept_count:]
        self.intercept_ = float(coefficients[:intercept_count].sum())
        return self

    def predict(self, X: Any) -> Array:
        """Return the expected response of each row.

        Parameters
        ----------
        X : array, sparse matrix or DataFrame of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        check_is_fitted(self)
        X = validate_data(self, X, accept_sparse="csr", dtype=np.float64, reset=False)
        return X @ self.coef_ + self.intercept_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _read_sample_weight(sample_weight: Any, row_count: int) -> Array:
    """Return one finite, non-negative weight per row, from None, a number or a vector."""
    if sample_weight is None:
        return np.ones(row_count)
    weights = check_array(
        np.full(row_count, sample_weight) if np.isscalar(sample_weight) else sample_weight,
        dtype=np.float64,
        ensure_2d=False,
        ensure_non_negative=True,
        input_name="sample_weight",
    )
    if weights.shape != (row_count,):
        raise ValueError(f"sample_weight must have shape ({row_count},); got {weights.shape}.")
    if not weights.any():
        raise ValueError("sample_weight is zero in every row.")
    return weights


def _find_independent_columns(design: Array, has_intercept: bool) -> Array:
    """Return a mask of the columns that are linearly independent of the earlier ones."""
    center, scale, _ = compute_location_scale(subsample_rows(design).T)
    if has_intercept:
        center[0] = 0.0
    else:
        scale, center = np.hypot(scale, center), 0 * center
    with np.errstate(over="ignore"):
        scaled = ((design - center) / np.where(scale > 0, scale, 1.0)).clip(-1e100, 1e100)
    # Bound each row's norm, so that one extreme row cannot make the columns appear collinear.
    scaled /= np.maximum(np.abs(scaled).max(axis=1, keepdims=True), 1.0)
    columns = np.linalg.qr(scaled, mode="r").T
    column_mask, basis = np.zeros(len(columns), dtype=bool), np.zeros((0, columns.shape[1]))
    for j, column in enumerate(columns):
        residual = column - basis.T @ (basis @ column)
        residual -= basis.T @ (basis @ residual)
        column_mask[j] = np.linalg.norm(residual) > _COLLINEARITY_TOLERANCE * np.linalg.norm(column)
        if column_mask[j]:
            basis = np.vstack([basis, residual / np.linalg.norm(residual)])
    return column_mask


def _is_saturated(design: Array, y: Array) -> bool:
    """Return whether there are no more distinct rows than columns."""
    column_count = design.shape[1]
    return (
        np.unique(y).size <= column_count
        and len(np.unique(np.c_[design, y], axis=0)) <= column_count
    )
