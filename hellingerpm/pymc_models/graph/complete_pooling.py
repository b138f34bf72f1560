"""The complete-pooling submodel of a hierarchical PyMC model."""

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pytensor.graph import graph_replace

from hellingerpm.numerics.compilation import Array
from hellingerpm.pymc_models.graph.parameters import ModelParameters, ParameterSpace


class CompletePoolingParameters(ParameterSpace):
    """The coordinates that remain when each marginalized variable is fixed at its support point.

    Attributes
    ----------
    coordinate_mask, variable_mask
        Select these coordinates and variables from those of the `full` model.
    """

    def __init__(self, full: ModelParameters) -> None:
        self.full, self.coordinate_mask = full, ~full.get_coordinate_mask(full.marginalized)
        self.variable_mask = np.array([v not in full.marginalized for v in full.variables])
        variables = [v for v in full.variables if v not in full.marginalized]
        sizes, links = full.sizes[self.variable_mask], full.links[self.coordinate_mask]
        super().__init__(variables, sizes, links)
        outputs = full.values
        for index in np.flatnonzero(~self.variable_mask)[::-1]:
            variable, value = full.variables[index], full.values[index]
            (center,) = full.replace_rvs([full.apply_transform(variable, support_point(variable))])
            # The support point may depend on the shape of its own variable.
            zeros = value.type.filter_variable(pt.zeros(full.shapes[index], value.dtype))
            center = value.type.filter_variable(graph_replace(center, {value: zeros}, strict=False))
            outputs = graph_replace(outputs, {value: center}, strict=False)
        self._embedding = full.build_function(outputs)
        self._embedding_derivative = full.build_derivative(outputs)

    def embed_points(self, theta: Array) -> Array:
        """Return the full model's coordinates."""
        return self._embedding(self._pad(theta))

    def embed_directions(self, theta: Array, directions: Array) -> Array:
        """Return the pushforward of `directions` to the full model at each point."""
        return self._embedding_derivative(self._pad(theta), self._pad(directions))

    def compute_log_prior_terms(self, theta: Array) -> Array:
        """Return the full model's terms, without those of the marginalized variables."""
        terms = self.full.compute_log_prior_terms(self.embed_points(theta))
        return terms[:, np.r_[self.coordinate_mask, True]]

    def compute_prior_gradient(self, theta: Array, prior_weights: Array) -> Array:
        """Return the partial gradient of those terms, at fixed marginalized variables."""
        full_weights = np.zeros(self.variable_mask.size)
        full_weights[self.variable_mask] = prior_weights
        gradient = self.full.compute_prior_gradient(self.embed_points(theta), full_weights)
        return gradient[:, self.coordinate_mask]

    def _pad(self, theta: Array) -> Array:
        padded = np.zeros((len(theta), self.coordinate_mask.size))
        padded[:, self.coordinate_mask] = theta
        return padded
