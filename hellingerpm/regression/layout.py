"""The parameter names of a regression or a univariate sample."""

from collections.abc import Sequence

from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.results.layout import ParameterLayout, Variable


def build_problem_layout(problem: RegressionProblem, terms: Sequence[str]) -> ParameterLayout:
    """Return `coef` and the nuisance parameters of a regression, or a sample's own names."""
    family = problem.family
    if family.component_count and "w_0" in family.parameter_names:
        first_components = list(zip(family.parameter_names, family.links))[
            :: family.component_count
        ]
        variables = (
            Variable(name.removesuffix("_0"), ("component",), link)
            for name, link in first_components
        )
        return ParameterLayout(tuple(variables), {"component": list(range(family.component_count))})
    if problem.is_sample:
        return ParameterLayout(
            tuple(
                Variable(name, (), link)
                for name, link in zip(family.parameter_names, problem.links)
            )
        )
    nuisance, coords = (
        [Variable(name, (), link) for name, link in zip(family.nuisance, family.nuisance_links)],
        {"term": list(terms)},
    )
    if problem.dispersion is not None:
        nuisance[0] = Variable("dispersion_coef", ("dispersion_term",))
        coords["dispersion_term"] = list(problem.dispersion_terms)
    return ParameterLayout((Variable("coef", ("term",)), *nuisance), coords)
