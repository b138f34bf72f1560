"""Selection of the bandwidth and the grid for a marginal fit."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hellingerpm.estimation.kde import compute_default_bandwidth
from hellingerpm.estimation.marginal_density import (
    MIN_BANDWIDTH,
    MarginalGrid,
    build_marginal_grid,
    requires_smoothing,
)
from hellingerpm.estimation.options import HellingerOptions
from hellingerpm.numerics.compilation import Array
from hellingerpm.regression.objectives.marginal import compute_sample_point
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.regression.solutions.affinity_maximum import compute_working_bandwidth
from hellingerpm.regression.starts.family import FamilyStart


@dataclass(frozen=True, eq=False)
class MarginalGridFactory:
    """Builds the grid on which a sample's density is compared with the model's."""

    problem: RegressionProblem
    start: FamilyStart
    options: HellingerOptions

    @cached_property
    def smoothed(self) -> bool:
        """Whether the data's density is a kernel estimate instead of relative frequencies."""
        problem = self.problem
        return self.options.bandwidth is not None or requires_smoothing(
            problem.family,
            compute_sample_point(problem, self.start.theta[None]),
            problem.observation_count,
        )

    def build_grid(self, theta: Array, bandwidth_factor: float = 1.0) -> MarginalGrid:
        """Return the grid at `theta`, a batch of one; `bandwidth_factor` scales its bandwidth."""
        options, bandwidth = self.options, None
        if self.smoothed:
            # The bandwidth for rounded responses is discontinuous in theta, so it is held fixed.
            is_fixed = self.start.rounded_family and not options.bandwidth
            bandwidth = self._compute_bandwidth(self.start.theta if is_fixed else theta[0])
            bandwidth = max(bandwidth * bandwidth_factor, MIN_BANDWIDTH)
        point = compute_sample_point(self.problem, theta)
        return build_marginal_grid(
            self.problem.family, point, bandwidth, options.kernel, options.smooth_model
        )

    def _compute_bandwidth(self, theta: Array) -> float:
        if self.options.bandwidth is not None:
            return compute_working_bandwidth(self.problem, theta, self.options) or 0.0
        family, observation_count = self.problem.family, self.problem.observation_count
        # Smoothing the model too removes the smoothing bias, so the bandwidth need not vanish.
        min_bandwidth = 0.2 if self.options.smooth_model else 0.05
        bandwidth = max(compute_default_bandwidth(observation_count), min_bandwidth)
        # A small bandwidth gives a very small sample spurious modes.
        bandwidth *= 1 + (3 / observation_count) ** 2
        if family.smoothed_logp is not None and not family.make_uniform_nodes:
            # Smoothing a nondifferentiable mode loses most of the Fisher information.
            bandwidth = max(0.3 * bandwidth, 0.05)
        if self.start.rounded_family and family.location_scale:
            relative_step = self.start.rounded_family.step / np.exp(theta[1])
            bandwidth = max(bandwidth, min(round(0.6 * relative_step, 2), 2.0))
        return bandwidth
