"""The sparse inverse subset, against the dense inverse."""

import numpy as np
from scipy import sparse

from hellingerpm.grid.linalg.gain import allocate_gain_matrix


def test_sparse_inverse_matches_dense_inverse():
    rng = np.random.default_rng(1)
    # Two blocks make the elimination tree a forest, and some rows are empty.
    blocks = [sparse.random_array((60, 25), density=0.07, rng=rng) for _ in range(2)]
    jacobian = sparse.vstack([sparse.block_diag(blocks), sparse.eye_array(50)]).tocsr()
    weights = rng.uniform(0.1, 2, 170)
    gain = allocate_gain_matrix(
        jacobian.indptr.astype(np.int64), jacobian.indices.astype(np.int64), 50
    )
    gain.factorize(jacobian, weights)
    inverse, dense = gain.compute_sparse_inverse(jacobian), jacobian.toarray()
    covariance = np.linalg.inv(dense.T * weights @ dense)
    hat = dense @ covariance @ dense.T
    np.testing.assert_allclose(inverse.compute_variances(), covariance.diagonal())
    np.testing.assert_allclose(inverse.compute_leverages(), hat.diagonal())
    for size in [1, 2, 3, 10, 170] * 20:
        rows = rng.choice(170, size, replace=False)
        np.testing.assert_allclose(inverse.compute_block(rows), hat[np.ix_(rows, rows)], atol=1e-12)
