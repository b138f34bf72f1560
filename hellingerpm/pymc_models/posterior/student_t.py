"""The counterpart of a PyMC model with Student-t noise in place of normal noise."""

import pymc as pm
from pytensor.tensor import TensorVariable

from hellingerpm.pymc_models.fitting.parsed_model import ParsedModel, parse_model
from hellingerpm.pymc_models.graph.structure import copy_model


def get_tail_parameter_names(parsed: ParsedModel) -> dict[str, str]:
    """Return the name of the degrees of freedom of each normal observed variable."""
    names = [v.name for v in parsed.observed if isinstance(v.op, pm.Normal)]
    if len(names) == 1 and "nu" not in parsed.model.named_vars:
        return {names[0]: "nu"}
    return {name: f"{name}_nu" for name in names}


def parse_student_t_model(parsed: ParsedModel) -> ParsedModel:
    """Replace each observed ``Normal(mu, sigma)`` by ``StudentT(nu, mu, sigma)``."""
    names = get_tail_parameter_names(parsed)
    if not names:
        raise ValueError(
            'likelihood="student_t" needs an observed pm.Normal, but the model has none among '
            f"{', '.join(map(repr, parsed.observed_names))}."
        )
    model = copy_model(parsed.model)
    with model:
        for name in names.values():
            pm.Gamma(name, 2, 0.1)

    def replace_normal(name: str, variable: TensorVariable, named: dict) -> TensorVariable:
        if name not in names:
            return variable
        _, size, mu, sigma = variable.owner.inputs
        return pm.StudentT.dist(named[names[name]], mu=mu, sigma=sigma, size=size)

    student_t = parse_model(copy_model(model, replace_normal), None, parsed.initial_values)
    student_t.dependence = parsed.dependence
    return student_t
