"""Smooth transitions that take the place of thresholds."""

from typing import Any

import numpy as np


def compute_smoothstep(value: Any, low: float, high: float) -> Any:
    """Return 0 up to `low`, 1 from `high`, and a cubic with a continuous slope between them."""
    fraction = np.fmin(np.fmax((value - low) / (high - low), 0.0), 1.0)
    return fraction * fraction * (3 - 2 * fraction)
