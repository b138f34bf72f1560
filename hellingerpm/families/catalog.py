"""The family that the `family` and `link` arguments of a model select."""

from typing import Any

import pymc as pm

from hellingerpm.families.builtin import FAMILIES
from hellingerpm.families.circular import VON_MISES
from hellingerpm.families.derived.excess_zeros import EXCESS_ZERO_CLASSES, build_excess_zero_family
from hellingerpm.families.derived.linked import PREDICTOR_MAPS, build_linked_family
from hellingerpm.families.family import Family
from hellingerpm.families.latent_errors import LATENT_ERRORS
from hellingerpm.families.mixtures import mixture
from hellingerpm.families.ordinal import MAX_LEVEL_COUNT, build_cumulative_family
from hellingerpm.families.pymc_classes import build_pymc_family
from hellingerpm.families.sinh_arcsinh import SINH_ARCSINH
from hellingerpm.numerics.validation import check_choice

_BASE_FAMILIES = FAMILIES | {family.name: family for family in (SINH_ARCSINH, VON_MISES)}
FAMILY_NAMES = (*_BASE_FAMILIES, *EXCESS_ZERO_CLASSES, "cumulative", "mvnormal")
# bambi's spellings.
_ALIASES = {"gaussian": "normal", "t": "student_t"} | {
    name.replace("negative_", "negative"): name for name in FAMILY_NAMES if "negative_" in name
}
_CLASS_NAMES = {distribution: name for name, distribution in EXCESS_ZERO_CLASSES.items()} | {
    pm.Bernoulli: "bernoulli"
}
# The link of each of PyMC's ordinal classes.
_ORDINAL_LINKS = {pm.OrderedLogistic: "logit", pm.OrderedProbit: "probit"}


def _get_name(family: Any) -> str | None:
    """Return the entry of `FAMILY_NAMES` that `family` stands for, or None."""
    if isinstance(family, Family):
        return None
    if isinstance(family, type):
        return "cumulative" if family in _ORDINAL_LINKS else _CLASS_NAMES.get(family)
    name = _ALIASES.get(family, family) if isinstance(family, str) else family
    check_choice("family", name, FAMILY_NAMES)
    return name


def get_response_kind(family: Any) -> str:
    """Return "binary" or "ordinal" if the responses of `family` are categories; else "number"."""
    return {"bernoulli": "binary", "cumulative": "ordinal"}.get(_get_name(family) or "", "number")


def resolve_family(family: Any, link: str | None = None, level_count: int = 0) -> Family:
    """Return the family of a name, a PyMC class or a `Family`, under `link` or its default.

    `level_count` is the number of levels of an ordinal response.
    """
    name = _get_name(family)
    if name == "mvnormal":
        raise ValueError("family='mvnormal' has no regression. Use Model.from_sample.")
    if name == "cumulative":
        link = _ORDINAL_LINKS.get(family, "logit") if link is None else link
        check_choice("Under family='cumulative', link", link, LATENT_ERRORS)
        if not 2 <= level_count <= MAX_LEVEL_COUNT:
            raise ValueError(
                f"family='cumulative' needs a response with 2 to {MAX_LEVEL_COUNT} levels; "
                f"got {level_count:,}."
            )
        return build_cumulative_family(level_count, link)
    if name in EXCESS_ZERO_CLASSES:
        base = FAMILIES[name.removeprefix("zero_inflated_").removeprefix("hurdle_")]
        return build_excess_zero_family(name, _apply_link(base, link, name))
    if name is not None:
        family = _BASE_FAMILIES[name]
    elif isinstance(family, type):
        family = mixture("normal", 2) if family is pm.NormalMixture else build_pymc_family(family)
    return _apply_link(family, link, family.name)


def _apply_link(family: Family, link: str | None, name: str) -> Family:
    if link is None:
        return family
    # The predictor of a lognormal family is the mean of the logarithm, by definition.
    is_fixed = not family.has_linear_predictor or family.distribution is pm.LogNormal
    choices = [family.link, *(() if is_fixed else PREDICTOR_MAPS[family.link])]
    check_choice(f"Under family={name!r}, link", link, choices)
    return build_linked_family(family, link)
