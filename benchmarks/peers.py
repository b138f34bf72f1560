"""Runs R on the same data. Set RSCRIPT if ``Rscript`` is not on the path."""

import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

_PRELUDE = """
suppressMessages({{library(robustbase); library(MASS); library(quantreg)}})
options(warn = -1); set.seed(1)
input <- file("{directory}/in", "rb"); output <- file("{directory}/out", "wb")
for (case in seq_len({cases})) {{
  shape <- readBin(input, "double", 2)
  X <- matrix(readBin(input, "double", prod(shape)), shape[1])
  y <- readBin(input, "double", shape[1])
  result <- as.double(local({{ {code} }}))
  writeBin(as.double(c(length(result), result)), output)
}}
close(output)
"""


def run_r(code, cases):
    """Evaluate R code, which sees `X` and `y`, for each (X, y). Return its numeric vectors."""
    with tempfile.TemporaryDirectory() as directory:
        with open(Path(directory, "in"), "wb") as file:
            for X, y in cases:
                np.array(X.shape, dtype=float).tofile(file)
                np.ascontiguousarray(X.T, dtype=float).tofile(file)
                np.asarray(y, dtype=float).tofile(file)
        script = Path(directory, "run.R")
        script.write_text(
            _PRELUDE.format(directory=Path(directory).as_posix(), cases=len(cases), code=code)
        )
        # glmrob writes a cache file to the working directory.
        subprocess.run([os.environ.get("RSCRIPT", "Rscript"), script], check=True, cwd=directory)
        values, results = np.fromfile(Path(directory, "out")), []
    while values.size:
        results.append(values[1 : 1 + int(values[0])])
        values = values[1 + int(values[0]) :]
    return results


def fit_lmrob(cases):
    """Return the coefficients of ``lmrob``, one case to a row."""
    # With the default k.max = 200, lmrob sometimes fails to converge, which biases comparisons.
    control = 'lmrob.control(cov = "none", k.max = 5000, max.it = 1000)'
    return np.array(run_r(f"lmrob.fit(X, y, {control})$coefficients", cases))
