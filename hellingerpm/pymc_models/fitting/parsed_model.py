"""A private copy of a user's PyMC model, parsed into coordinates, rows and reported variables."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any

import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from pytensor.tensor.elemwise import DimShuffle

from hellingerpm.inference.dependence import INDEPENDENT, RowDependence
from hellingerpm.inference.pymc_terms import (
    CORRECTION_SUFFIX,
    get_original_transform,
    set_transform,
)
from hellingerpm.numerics.compilation import Array
from hellingerpm.pymc_models.fitting.block import CoordinateBlock, build_coordinate_block
from hellingerpm.pymc_models.fitting.factorization import Matrix
from hellingerpm.pymc_models.fitting.problem import ModelProblem
from hellingerpm.pymc_models.graph.coloring import color_by_nan_propagation
from hellingerpm.pymc_models.graph.complete_pooling import CompletePoolingParameters
from hellingerpm.pymc_models.graph.incomplete_rows import unwrap_distribution
from hellingerpm.pymc_models.graph.interpreter import Interpreter, evaluate_constant
from hellingerpm.pymc_models.graph.observed import ObservedVariable
from hellingerpm.pymc_models.graph.parameters import ModelParameters
from hellingerpm.pymc_models.graph.potentials import (
    convert_censoring_potentials,
    mark_selected_variables,
)
from hellingerpm.pymc_models.graph.structure import (
    check_model_supported,
    copy_model,
    find_data_arrays,
    find_free_parents,
    find_random_parents,
    get_distribution_parameters,
)

# A larger deterministic in the shape of the rows is never reported.
_MAX_ROW_SHAPED_SIZE = 100
# With more reported values than a summary has rows, the variables are listed by size.
_MAX_UNSORTED_SIZE = 40


@dataclass(eq=False)
class ParsedModel:
    """The result of `parse_model`.

    Attributes
    ----------
    observed
        The variables whose rows are weighted.
    data
        The values of all observed variables, by name.
    initial_values
        The user's initial values, by name.
    """

    model: pm.Model
    parameters: ModelParameters
    observed: list[ObservedVariable]
    data: dict[str, Array]
    initial_values: Mapping[str, Array]
    dependence: RowDependence = INDEPENDENT
    _block: CoordinateBlock | None = field(default=None, init=False)

    def __reduce__(self) -> tuple:
        # A model holds local functions, which pickle cannot serialize.
        arguments = cloudpickle.dumps(self.model), self.observed_names, self.initial_values
        return _unpickle, arguments, {"dependence": self.dependence}

    @property
    def observed_names(self) -> list[str]:
        """The names of the variables whose rows are weighted."""
        return [variable.name for variable in self.observed]

    @cached_property
    def candidate_points(self) -> Array:
        """The user's initial values, the priors' support point, then draws from the prior."""
        parameters = self.parameters
        point = parameters.center
        if self.initial_values:
            point = parameters.build_point_sampler(self.initial_values)(np.random.default_rng(0))
        point = np.where(np.isfinite(point), point, parameters.center)
        return np.vstack([point, parameters.prior_draws])

    @cached_property
    def pooled_parameters(self) -> CompletePoolingParameters:
        """The coordinates of the complete-pooling submodel."""
        return CompletePoolingParameters(self.parameters)

    @cached_property
    def is_dispersion(self) -> Array:
        """A mask of the coordinates that act as dispersion or shape parameters.

        These are the constrained scalars that set a distribution's parameter for all rows alike,
        unless the model has no other coordinate.
        """
        parameters = self.parameters
        parents = find_free_parents(self.model, self._scalar_arguments)
        scalars = [
            v for v, n in zip(parameters.variables, parameters.sizes) if n == 1 and v in parents
        ]
        is_constrained = parameters.links != "identity"
        return parameters.get_coordinate_mask(scalars) & is_constrained & (parameters.size > 1)

    @cached_property
    def _is_scalar_parent(self) -> Array:
        inputs = [v for name in self.observed_names for v in self.model[name].owner.inputs]
        mask = self.parameters.get_coordinate_mask(list(find_free_parents(self.model, inputs)))
        return mask & np.repeat(self.parameters.sizes == 1, self.parameters.sizes)

    @cached_property
    def _omits_jacobian(self) -> Array:
        """A mask of the positive dispersions that are themselves arguments of a distribution.

        The likelihood keeps them from 0, and with a vague prior they then equal the flat prior's.
        """
        parameters, arguments = self.parameters, self._scalar_arguments
        direct = [
            a.owner.inputs[0] for a in arguments if a.owner and isinstance(a.owner.op, DimShuffle)
        ]
        mask = parameters.get_coordinate_mask(arguments + direct) & (parameters.links == "log")
        return mask & self.is_dispersion & (not parameters.marginalized)

    @cached_property
    def _scalar_arguments(self) -> list[TensorVariable]:
        """The distributions' scalar arguments, and scalar factors of both shapes of a beta."""
        variables = [self.model[name] for name in self.observed_names]
        arguments = [a for variable in variables for a, _ in get_distribution_parameters(variable)]
        products = [a.owner for a in arguments if a.owner and a.owner.op == pt.mul]
        if any(isinstance(v.op, (pm.Beta, pm.BetaBinomial)) for v in self.observed):
            arguments += [factor for node in products for factor in node.inputs]
        return [
            a for a, shape in zip(arguments, self.compute_shapes(arguments)) if prod(shape) == 1
        ]

    def build_problem(self, use_priors: bool = True, is_pooled: bool = False) -> ModelProblem:
        """Return the problem of the complete rows; if `is_pooled`, under complete pooling."""
        parameters = self.pooled_parameters if is_pooled else self.parameters
        # A hierarchical model keeps every prior term: the Jacobians keep its scales positive.
        prior_weights = [
            bool(self.parameters.marginalized)
            or (use_priors and not isinstance(variable.owner.op, pm.HalfFlat))
            for variable in parameters.variables
        ]
        mask = self.pooled_parameters.coordinate_mask if is_pooled else slice(None)
        return ModelProblem(
            parameters,
            self.observed,
            [np.flatnonzero(variable.is_complete) for variable in self.observed],
            np.concatenate([v.data[v.is_complete.ravel()] for v in self.observed])[None],
            np.array(prior_weights, dtype=np.float64),
            self._prior_scales[mask],
            self.is_dispersion[mask],
            self._omits_jacobian[mask],
            self._is_scalar_parent[mask],
        )

    def get_block(self, theta: Array) -> CoordinateBlock:
        """Return the block of the marginalized variables, or else of all. It is built once."""
        if self._block is None:
            marginalized = self.parameters.marginalized
            self._block = build_coordinate_block(
                self.build_problem(),
                marginalized or self.parameters.variables,
                np.vstack([theta, self.candidate_points[-2:]]),
                are_group_effects=bool(marginalized),
            )
        return self._block

    @cached_property
    def reported_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each free variable, and of each deterministic that is not one per row."""
        model, fitted = self.model, set(self.parameters.variables)
        derived = [v for v in model.deterministics if find_random_parents(model, [v]) <= fitted]
        variables = [*self.parameters.variables, *derived]
        arrays = (*self.data.values(), *self.observed_masks.values())
        row_shapes = [array.shape for array in arrays if array.size > 1]

        def is_per_row(variable: TensorVariable, shape: tuple[int, ...]) -> bool:
            # Effects may be as many as the rows, but they depend on no predictor.
            predictors = find_data_arrays([variable], model.basic_RVs).values()
            lengths = {length for predictor in predictors for length in predictor.shape}
            return any(
                row_shape in (shape[: len(row_shape)], shape[-len(row_shape) :])
                and (prod(shape) > _MAX_ROW_SHAPED_SIZE or lengths & {*row_shape})
                for row_shape in row_shapes
            )

        shapes = {
            variable: shape
            for variable, shape in zip(variables, self.compute_shapes(variables))
            if variable in fitted or not is_per_row(variable, shape)
        }
        order = list(shapes)
        if sum(map(prod, shapes.values())) > _MAX_UNSORTED_SIZE:
            # A summary omits the middle of a long table, so small variables precede the effects.
            order.sort(key=lambda v: (v in self.parameters.marginalized, prod(shapes[v])))
        return {variable.name: shapes[variable] for variable in order}

    def compute_shapes(self, variables: Sequence[TensorVariable]) -> list[tuple[int, ...]]:
        """Return the shapes of some of the model's variables."""
        parameters = self.parameters
        evaluate = Interpreter(parameters.values, parameters.replace_rvs(variables))
        return [value.shape for value in evaluate(*parameters.split_vector(parameters.center))]

    @cached_property
    def observed_masks(self) -> dict[str, Array]:
        """A mask of the observed entries of each array with missing values, by the array's name."""
        masks, variables = {}, self.model.named_vars
        for name in (key.removesuffix("_observed") for key in self.data if "_observed" in key):
            if {name, f"{name}_observed", f"{name}_unobserved"} <= variables.keys():
                parts = [variables[f"{name}_observed"], variables[f"{name}_unobserved"]]
                (masks[name],) = Interpreter(parts, [variables[name]])(np.ones(1), np.zeros(1))
        return {name: mask > 0 for name, mask in masks.items()}

    @cached_property
    def interval_links(self) -> dict[str, str]:
        """The link on which each reported variable's intervals are symmetric."""
        links = {"log": "log", "logodds": "logit"}
        names = {v.name: getattr(t, "name", "") for v, t in self.model.rvs_to_transforms.items()}
        return {name: links.get(names.get(name, ""), "identity") for name in self.reported_shapes}

    def compute_reported(self, theta: Array) -> Array:
        """Return the flattened reported variables at a batch of points."""
        return self._reported_function(theta)

    def compute_free_values(self, point: Array) -> dict[str, Array]:
        """Return the free variables' values at one point, by name."""
        shapes = self.reported_shapes
        stops = np.cumsum([prod(shape) for shape in shapes.values()])
        values = dict(zip(shapes, np.split(self.compute_reported(point[None])[0], stops)))
        return {v.name: values[v.name].reshape(shapes[v.name]) for v in self.parameters.variables}

    def compute_reported_jacobian(self, point: Array) -> Matrix:
        """Return the Jacobian of `compute_reported` at one point."""
        differentiate = self.parameters.build_derivative(self._reported_graphs)
        coloring = color_by_nan_propagation(
            lambda directions: differentiate(point[None], directions),
            list(self.parameters.sizes),
            self.compute_reported(point[None]).size,
        )
        return coloring.decompress(differentiate(point[None], coloring.directions))

    @cached_property
    def _reported_graphs(self) -> list[TensorVariable]:
        return self.parameters.replace_rvs([self.model[name] for name in self.reported_shapes])

    @cached_property
    def _reported_function(self) -> Callable[[Array], Array]:
        return self.parameters.build_function(self._reported_graphs)

    @cached_property
    def _prior_scales(self) -> Array:
        """Each coordinate's interquartile range under the prior; at most 1 if transformed."""
        ranges = np.subtract(*np.quantile(self.candidate_points, [0.75, 0.25], axis=0))
        ranges = np.where(self.parameters.links == "identity", ranges, np.minimum(ranges, 1.0))
        return np.where(ranges > 0, ranges, 1.0)


def parse_model(
    model: pm.Model,
    weighted_names: Collection[str] | None = None,
    initial_values: Mapping[str, Array] | None = None,
) -> ParsedModel:
    """Validate, copy and parse `model`.

    `weighted_names` are the observed variables whose rows get weights; by default all. The others
    keep their ordinary likelihood. `initial_values` default to the model's own.
    """
    names = [v.name for v in model.observed_RVs if not weighted_names or v.name in weighted_names]
    check_model_supported(model, [model[name] for name in names])
    initial_values = initial_values or {
        variable.name: value
        for variable, value in model.rvs_to_initial_values.items()
        if isinstance(value, np.ndarray)
    }
    model = copy_model(
        model, lambda _, v, __: unwrap_distribution(v), get_corrections(model).values()
    )
    for variable in model.free_RVs:
        transform = get_original_transform(model, variable)
        if transform is not model.rvs_to_transforms[variable]:
            set_transform(model, variable, transform)
    if not weighted_names:
        convert_censoring_potentials(model)
        names = [variable.name for variable in model.observed_RVs]
    if not names:
        raise ValueError("The model has no observed variables, so there is nothing to fit.")
    data = {v.name: np.array(evaluate_constant(model.rvs_to_values[v])) for v in model.observed_RVs}
    for name in names:
        if not data[name].size:
            raise ValueError(f"{name!r} has no observations.")
    parameters = ModelParameters(model, [v for v in model.observed_RVs if v.name not in names])
    observed = [ObservedVariable(parameters, name, model[name], data[name]) for name in names]
    for observed_variable in observed:
        observed_variable.check_shape()
        observed_variable.check_cdf()
    mark_selected_variables(model, observed)
    return ParsedModel(model, parameters, observed, data, initial_values)


def get_corrections(model: pm.Model) -> dict[str, TensorVariable]:
    """Return the potentials of `replace_likelihood`, by the names of their observed variables."""
    potentials = {potential.name: potential for potential in model.potentials}
    return {
        variable.name: potentials[name]
        for variable in model.observed_RVs
        if (name := variable.name + CORRECTION_SUFFIX) in potentials
    }


def _unpickle(model: bytes, *arguments: Any) -> ParsedModel:
    return parse_model(cloudpickle.loads(model), *arguments)
