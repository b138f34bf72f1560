"""Many fits, wide designs, absorbed factors, Dask and the limits. `--effort` scales the sizes."""

import signal
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
import scipy.sparse
from distributed import Client, LocalCluster
from peers import run_r
from report import print_header, print_row, run_parts
from scale_cases import LEVERAGE_KINDS, simulate_bad_leverage, simulate_regression

import hellingerpm as hpm

CLUSTER_OPTIONS = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}


def measure_cpu_time(function):
    """Return the CPU seconds of ``function()``, and its result."""
    start = time.process_time()
    result = function()
    return time.process_time() - start, result


def compute_table(*arguments, **keywords):
    """Return the estimates, errors and bounds of a formula's default fit."""
    return hpm.Model(*arguments, **keywords).fit().table()


def run_groups(rng, effort):
    """Time regressions of 60 rows and 3 columns, with standard errors."""
    group_count = int(10_000 * effort)
    X, y = simulate_regression(rng, 60 * group_count, 3)
    data = pd.DataFrame({"x": X[:, 1], "z": X[:, 2], "y": y, "g": np.arange(y.size) // 60})
    hpm.fit_groups("y ~ x + z", data[:6000], "g")
    seconds, fits = measure_cpu_time(lambda: hpm.fit_groups("y ~ x + z", data, "g"))
    cases = list(zip(X.reshape(-1, 60, 3)[:300], y.reshape(-1, 60)))
    loop_seconds, tables = measure_cpu_time(
        lambda: np.array([hpm.Model.from_arrays(*case).fit().table() for case in cases])
    )
    code = "start <- proc.time(); summary(lmrob(y ~ X - 1)); sum((proc.time() - start)[1:2])"
    print_header("Method", "ms per fit")
    print_row("fit_groups", 1000 * seconds / group_count)
    print_row("a loop of Model.from_arrays", 1000 * loop_seconds / len(cases))
    print_row("a loop of lmrob", 1000 * np.mean(run_r(code, cases)[10:]))
    estimates = fits.to_dataframe().estimate.to_numpy().reshape(group_count, -1)[: len(cases)]
    print("Largest difference in se:", np.abs((estimates - tables[:, 0]) / tables[:, 1]).max())


def run_wide(rng, effort):
    """Time a fit of 10,000 rows and 1,000 columns."""
    hpm.Model.from_arrays(*simulate_regression(rng, 700, 70)).fit().table()
    X, y = simulate_regression(rng, int(10_000 * effort), int(1000 * effort))
    seconds, fit = measure_cpu_time(lambda: hpm.Model.from_arrays(X, y).fit())
    print_header("Step", "CPU seconds")
    print_row("fit", seconds)
    print_row("standard errors", measure_cpu_time(fit.table)[0])
    print_row("numpy.linalg.lstsq", measure_cpu_time(lambda: np.linalg.lstsq(X, y))[0])


def run_leverage(rng, effort):
    """Count the fits whose error on the good rows is below one noise standard deviation."""
    print_header("20% bad leverage points", "500 × 50", "2,000 × 200")
    for kind in LEVERAGE_KINDS:
        cells = []
        for column_count, replicate_count in (50, int(40 * effort)), (200, int(10 * effort)):
            success_count = 0
            for _ in range(replicate_count):
                X, y, beta = simulate_bad_leverage(rng, kind, 10 * column_count, column_count)
                error = hpm.Model.from_arrays(X, y).fit().params.coef.values - beta
                success_count += np.mean((X[len(X) // 5 :] @ error) ** 2) < 1
            cells.append(f"{success_count} of {replicate_count}")
        print_row(kind, *cells)


def simulate_levels(rng, row_count, level_count):
    """Return a table with 5% outliers, slopes of 1, and a factor that correlates with `x0`."""
    X, y = simulate_regression(rng, row_count, 4)
    levels = rng.integers(level_count, size=row_count)
    effects = rng.normal(size=level_count)[levels]
    data = pd.DataFrame(X[:, 1:]).add_prefix("x")
    return data.assign(x0=data.x0 + effects, y=y + 3 * effects, g=levels)


def run_absorb(rng, effort):
    """Time absorbed factors beside pyfixest, which this part needs."""
    import pyfixest

    formula = "y ~ x0 + x1 + x2"
    print_header(
        "Rows", "Levels", "CPU seconds", "pyfixest", "Peak MB", "Largest slope error in se"
    )
    for row_count, level_count in (100_000, 500), (100_000, 1900), (1_000_000, 50_000):
        data = simulate_levels(rng, int(row_count * effort), int(level_count * effort))
        fit = partial(compute_table, formula, data, absorb="g")
        fit_peer = partial(pyfixest.feols, f"{formula} | g", data, vcov="hetero")
        fit_peer()
        tracemalloc.start()
        table = fit()
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        times = measure_cpu_time(fit)[0], measure_cpu_time(fit_peer)[0]
        error = np.abs((table[0] - 1) / table[1])[:3].max()
        print_row(row_count, level_count, *times, peak_bytes // 10**6, error)


def run_dask(rng, effort):
    """Fit 50 million rows and 10 columns from Parquet, on two workers of 1.5 GB each."""
    partition_count, formula = int(100 * effort), "y ~ ."
    with tempfile.TemporaryDirectory() as directory:
        for index in range(partition_count):
            X, y = simulate_regression(rng, 500_000, 10)
            frame = pd.DataFrame(X[:, 1:]).add_prefix("x").assign(y=y)
            frame.to_parquet(Path(directory, f"{index}.parquet"), use_dictionary=False)
        data = dd.read_parquet(directory)
        with (
            LocalCluster(n_workers=2, memory_limit="1.5GB", **CLUSTER_OPTIONS) as cluster,
            Client(cluster),
        ):
            compute_table(formula, data.partitions[:2])
            start = time.perf_counter()
            fit = hpm.Model(formula, data).fit()
            table, seconds = fit.table(), time.perf_counter() - start
        difference = np.nan
        if partition_count <= 20:
            expected = compute_table(formula, data.compute())
            difference = np.abs((table[0] - expected[0]) / expected[1]).max()
    print_header("Rows", "Seconds", "Passes", "Largest error in se", "Difference from memory in se")
    error = np.abs((table[0] - 1) / table[1])[:-1].max()
    print_row(500_000 * partition_count, seconds, fit.n_iter + 4, error, difference)


def run_executor(rng, effort):
    """Compare bootstraps of 100,000 rows and 5 columns on threads and on Dask."""
    fit = hpm.Model.from_arrays(*simulate_regression(rng, 100_000, 5)).fit()
    print_header("Executor", "Refits", "Seconds", "Client MB afterwards")
    with LocalCluster(n_workers=2, **CLUSTER_OPTIONS) as cluster, Client(cluster) as client:
        for name, executor in ("threads", None), ("Dask", client.get_executor()):
            fit.bootstrap(8, executor=executor, progressbar=False)
            for draws in int(200 * effort), int(2000 * effort):
                start = time.perf_counter()
                fit.bootstrap(draws, executor=executor, progressbar=False)
                memory = psutil.Process().memory_info().rss // 10**6
                print_row(name, draws, time.perf_counter() - start, memory)


def run_limits(rng, effort):
    """Time the refusal of a call just over each limit."""
    row_count = 100_000
    data = pd.DataFrame({name: rng.integers(100, size=row_count) for name in "ab"})
    data = data.assign(c=np.arange(row_count) % 2001, x=rng.normal(size=row_count))
    data["y"] = rng.normal(size=row_count)
    model = hpm.Model("y ~ x", data[:100])
    fit, wide_fit = model.fit(), hpm.Model.from_arrays(*simulate_regression(rng, 2000, 100)).fit()
    draws = fit.bootstrap(3001, progressbar=False)
    weighted = hpm.Model("y ~ x", data[:100], freq_weights=np.full(100, 200_001)).fit()
    calls = {
        "C(a)*C(b), 100 levels each": lambda: hpm.Model("y ~ C(a)*C(b)", data),
        "2,001 levels": lambda: hpm.Model("y ~ C(c)", data),
        "2,001 sparse columns": lambda: hpm.Model.from_arrays(
            scipy.sparse.eye_array(row_count, 2001), data.y
        ),
        "1,000,001 refits": lambda: fit.bootstrap(1_000_001),
        "100 million bootstrap values": lambda: wide_fit.bootstrap(990_100),
        "20 million residuals": lambda: weighted.bootstrap(10, "residual"),
        "300 million predictions": lambda: model.predict(draws, data),
        "6 components": lambda: hpm.mixture("normal", 6),
        "101 variables": lambda: hpm.Model.from_sample(np.ones((10_000, 101)), "mvnormal"),
        "101 panels": lambda: hpm.plot_compare({"fit": wide_fit}),
    }
    print_header("Call", "CPU seconds", "Message")
    for name, call in calls.items():
        start, message = time.process_time(), "**accepted**"
        try:
            call()
        except ValueError as error:
            message = str(error)[:70]
        print_row(name, time.process_time() - start, message)


def run_interrupts(rng, effort):
    """Measure the CPU time from SIGINT to KeyboardInterrupt, during a wide fit."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    hpm.Model.from_arrays(*simulate_regression(rng, 700, 70)).fit().table()
    X, y = simulate_regression(rng, int(10_000 * effort), int(1000 * effort))
    handled_times = [time.process_time()]

    def record_time(*_):
        handled_times.append(time.process_time())

    # Python runs any signal's handler at the same points, so one fit gives the longest delay.
    signal.signal(signal.SIGVTALRM, record_time)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.01, 0.01)
    hpm.Model.from_arrays(X, y).fit().table()
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    print(f"\nLongest delay of a signal: {np.diff(handled_times).max():.2f} CPU seconds")


if __name__ == "__main__":
    parts = run_groups, run_wide, run_leverage, run_absorb, run_dask, run_executor, run_limits
    run_parts(__doc__, {f.__name__.removeprefix("run_"): f for f in (*parts, run_interrupts)})
