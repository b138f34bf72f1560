"""The group effects of a mixed model."""

from matplotlib.axes import Axes
from scipy.special import ndtri

from hellingerpm.inference.solution import OUTLIER_WEIGHT
from hellingerpm.mixed.solution import MixedSolution
from hellingerpm.numerics.validation import check_choice, check_probability
from hellingerpm.plots.canvas import (
    MODEL_COLOR,
    OUTLIER_COLOR,
    RASTERIZE_ROW_COUNT,
    REFERENCE_COLOR,
    add_legend,
    escape_mathtext,
    get_or_create_axes,
    set_row_labels,
)
from hellingerpm.plots.fit_access import check_fit
from hellingerpm.results.fit import Fit

# More labels than this would overlap.
_MAX_LABELED_GROUPS = 40


def plot_group_effects(
    fit: Fit,
    ax: Axes | None = None,
    *,
    group: str | None = None,
    term: str | None = None,
    prob: float = 0.95,
) -> Axes:
    """Draw one effect of each group in increasing order, with intervals, and mark rejected groups.

    Parameters
    ----------
    fit : Fit
        Of a formula with group terms.
    ax : matplotlib.axes.Axes, optional
    group, term : str, optional
        The grouping and its effect. By default the first of each.
    prob : float, default 0.95
        The probability of the intervals, and of the band that the effects' distribution gives.

    Returns
    -------
    matplotlib.axes.Axes
    """
    solution = check_fit(fit).solution
    if not isinstance(solution, MixedSolution):
        raise ValueError("The plot of group effects needs a formula with a term such as (1 | g).")
    check_probability("prob", prob)
    names = [grouping.name for grouping in solution.groupings]
    check_choice("group", group := names[0] if group is None else group, names)
    grouping = solution.groupings[index := names.index(group)]
    check_choice("term", term := grouping.terms[0] if term is None else term, grouping.terms)
    column, multiple = grouping.terms.index(term), ndtri((1 + prob) / 2)
    effects = solution.compute_group_effects()[index][:, column]
    errors = solution.compute_group_effect_errors()[index][:, column]
    is_rejected = solution.compute_group_weights()[index] < OUTLIER_WEIGHT
    order, is_labeled = effects.argsort(kind="stable"), effects.size <= _MAX_LABELED_GROUPS
    ranks = order.argsort()

    ax = get_or_create_axes(ax, max(4.2, 0.17 * effects.size + 1) if is_labeled else 4.2)
    half_width = multiple * float(fit.params["group_sd"].sel(group_term=f"{term}|{group}"))
    band_label = f"{100 * prob:.6g}% of groups"
    ax.axvspan(-half_width, half_width, color=REFERENCE_COLOR, alpha=0.2, lw=0, label=band_label)
    ax.axvline(0.0, color=REFERENCE_COLOR, linewidth=0.9)
    for mask, color, marker, label in (
        (~is_rejected, MODEL_COLOR, "o", "effect"),
        (is_rejected, OUTLIER_COLOR, "X", "rejected group"),
    ):
        if mask.any():
            ax.errorbar(
                effects[mask], ranks[mask], xerr=multiple * errors[mask], fmt=marker, color=color,
                markersize=4.5 if is_labeled else 2, linewidth=1 if is_labeled else 0.3,
                label=label, rasterized=effects.size > RASTERIZE_ROW_COUNT,
            )  # fmt: skip
    if is_labeled:
        set_row_labels(ax, [escape_mathtext(label) for label in grouping.labels[order]])
    else:
        ax.invert_yaxis()
    ax.set_xlabel(escape_mathtext(f"effect on {term}"))
    ax.set_ylabel(escape_mathtext(group if is_labeled else f"rank among the groups of {group}"))
    add_legend(ax)
    return ax
