"""Loss functions, each with `loss`, `psi` and `weight` of a standardized residual.

Examples
--------
>>> float(Huber(k=1.5).psi(-4.0))
-1.5
"""

from hellingerpm.robust.losses import Absolute, Huber, Loss, Squared, Tukey

__all__ = ["Absolute", "Huber", "Loss", "Squared", "Tukey"]
