"""The options of the Hellinger fit, and their validation."""

from dataclasses import dataclass

from hellingerpm.estimation.kde import KERNELS
from hellingerpm.estimation.optimizer import OPTIMIZERS, OptimizerOptions
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.validation import check_choice, check_positive

DENSITIES = ("marginal", "pointwise", "pooled")
# The convergence tolerance of refits, in standard errors.
REFIT_TOL = 5e-3


@dataclass(frozen=True)
class HellingerOptions:
    """The keywords of ``Model.fit(method="hellinger")``; `start` is a flat vector of parameters."""

    density: str | None = None
    bandwidth: float | None = None
    kernel: str = "gaussian"
    smooth_model: bool = True
    optimizer: str = "natural"
    step_size: float | None = None
    start: Array | None = None
    tol: float | None = None
    max_iter: int | None = None

    def __post_init__(self) -> None:
        if self.density is not None:
            check_choice("density", self.density, DENSITIES)
        check_choice("kernel", self.kernel, KERNELS)
        check_choice("optimizer", self.optimizer, OPTIMIZERS)
        for name in ("bandwidth", "step_size", "tol", "max_iter"):
            if getattr(self, name) is not None:
                check_positive(name, getattr(self, name), integer=name == "max_iter")
        if self.step_size is not None and self.optimizer != "steepest":
            raise ValueError('step_size applies only to optimizer="steepest".')

    def build_optimizer_options(
        self, observation_count: float, relative_error: float = 0.0
    ) -> OptimizerOptions:
        """Return the optimizer's options, given the residuals' relative floating-point error."""
        tol = self.tol or max(
            min(1e-6 * max(observation_count / 1000, 1), 1e-2),
            30 * relative_error * observation_count**0.5,
        )
        max_iter = self.max_iter or (20_000 if self.optimizer == "steepest" else 1000)
        return OptimizerOptions(self.optimizer, tol, max_iter, self.step_size, observation_count)
