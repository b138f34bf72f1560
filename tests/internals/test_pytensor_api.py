import numpy as np
import pytensor
import pytensor.tensor as pt
from numba.core.dispatcher import Dispatcher

from hellingerpm.internals.pytensor_api import get_numba_dispatcher


def test_dispatcher_maps_arrays_to_a_tuple_of_outputs():
    x = pt.dvector("x")
    dispatcher = get_numba_dispatcher(pytensor.function([x], [2 * x], mode="NUMBA"))
    assert isinstance(dispatcher, Dispatcher)
    (doubled,) = dispatcher(np.arange(3.0))
    np.testing.assert_array_equal(doubled, [0, 2, 4])
