"""The interpreter of graphs, against PyTensor's function evaluation."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

from hellingerpm.pymc_models.graph.interpreter import build_batched_function, build_sampler

SMALL = np.array([1, 2, 100], dtype="int8")
GRAPHS = {
    "small integers": lambda v: v * pt.log(SMALL) + pt.add(SMALL, SMALL, np.int64(1)),
    "powers": lambda v: v**1 + v**2 - pt.abs(v) ** np.array([2.0, 1.0, 0.5]),
    "repeated terms": lambda v: pt.mul(v, 2.0, v, v.sum()) + pt.add(v, v, v),
    "masks": lambda v: pt.switch((v > 0) + (v > 1), 1, v) * (v < 2),
    "broadcasts": lambda v: pt.ones_like(v).sum() + pt.second(v, v[0]).sum(),
    "axes": lambda v: (v[:, None, None] * v[:2]).dimshuffle(2, "x", 0).max(axis=-1),
    "ranges": lambda v: pt.outer(v, v)[pt.arange(v.shape[0]), pt.arange(v.shape[0])],
    "lower triangle": lambda v: pt.linalg.solve_triangular(2 + pt.outer(v, v), v, lower=True),
    "upper triangle": lambda v: pt.linalg.solve_triangular(2 + pt.outer(v, v), pt.diag(v)),
    "constant": lambda v: pt.as_tensor([1.0, 2.0]),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_batch_gives_what_pytensor_gives_for_each_point(name):
    vector, points = pt.dvector(), np.random.default_rng(0).normal(size=(4, 3))
    graph = GRAPHS[name](vector)
    function = pytensor.function([vector], graph, mode="FAST_COMPILE", on_unused_input="ignore")
    expected, (result,) = (
        np.array([function(p) for p in points]),
        build_batched_function([(vector, (None,))], [graph])(points),
    )
    np.testing.assert_allclose(np.broadcast_to(result, expected.shape), expected, rtol=1e-6)


def test_categorical_draws_have_their_probabilities():
    p = np.array([[0.1, 0.0, 0.9], [0.5, 0.3, 0.2]])
    (draws,) = build_sampler([pm.Categorical.dist(p, shape=(4000, 2))])(np.random.default_rng(0))
    np.testing.assert_allclose((draws[..., None] == np.arange(3)).mean(axis=0), p, atol=0.03)
