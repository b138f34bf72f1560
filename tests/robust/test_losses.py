"""Loss functions against finite differences and closed forms."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import hellingerpm as hpm


@pytest.mark.parametrize(
    "loss",
    [hpm.losses.Squared(), hpm.losses.Absolute(), hpm.losses.Huber(1.5), hpm.losses.Tukey(4.5)],
)
def test_psi_is_the_derivative_of_the_loss(loss):
    z = np.linspace(-7, 7, 40)
    assert_allclose(loss.psi(z), (loss.loss(z + 1e-6) - loss.loss(z - 1e-6)) / 2e-6, atol=1e-7)
    assert_allclose(loss.weight(z) * z, loss.psi(z))
    assert loss.loss(0) == loss.psi(0) == 0
    assert np.isnan(loss.psi(np.nan))
    assert loss.weight(xr.DataArray(z, dims="obs")).dims == ("obs",)


def test_psi_has_its_closed_form():
    z = np.array([-np.inf, -5.0, -1.0, 0.5, 2.0, 1e300])
    assert_allclose(hpm.losses.Huber(1.5).psi(z), z.clip(-1.5, 1.5))
    clipped = z.clip(-4.5, 4.5)
    assert_allclose(hpm.losses.Tukey(4.5).psi(z), clipped * (1 - clipped**2 / 4.5**2) ** 2)
    assert_allclose(hpm.losses.Absolute().psi(z), np.sign(z))
