"""State estimation on pandapower's transmission cases. Needs the `grid` extra.

Every bus has meters of V, P and Q, and every branch end of P and Q, taken from the power flow's
result tables. A bad meter is off by 20 to 100 sigma, either way.
"""

import copy
import logging
import multiprocessing
import resource
import time
import warnings
from functools import cache, partial

import numpy as np
import pandapower as pp
import pandas as pd
from pandapower import estimation, networks
from report import parse_arguments, print_header, print_row
from timings.clock import format_duration, print_speed_header, print_speed_row, time_call

from hellingerpm import grid

# Each case with its number of replicates.
REPLICATE_COUNTS = {
    "case14": 100, "case24_ieee_rts": 60, "GBreducednetwork": 40, "case30": 60, "case_ieee30": 60,
    "case39": 60, "case57": 60, "case89pegase": 40, "case118": 40, "case145": 20, "iceland": 40,
    "case_illinois200": 30, "case300": 30, "case1354pegase": 10, "case1888rte": 10,
    "GBnetwork": 10, "case2848rte": 10, "case2869pegase": 10,
    "case3120sp": 10, "case6470rte": 4, "case6495rte": 4, "case6515rte": 4,
}  # fmt: skip
SELECTED_CASES = ("case14", "case118", "case300", "case1354pegase", "case2869pegase")
ACCURACY_COLUMNS = (
    "precision",
    "recall",
    "median ratio",
    "worst ratio",
    "ratio > 1.25",
    "converged",
)
# Seconds after which one call of pandapower is stopped.
PEER_TIMEOUT = 12


@cache
def load_solved_case(case):
    """Return the net after a power flow, and its noiseless meters."""
    net = getattr(networks, case)()
    pp.runpp(net)
    locations = [
        ("v", "bus", None, "vm_pu"),
        ("p", "bus", None, "p_mw"),
        ("q", "bus", None, "q_mvar"),
    ]
    for kind, sides in (("line", ("from", "to")), ("trafo", ("hv", "lv"))):
        for side in sides if len(net[kind]) else ():
            locations += [("p", kind, side, f"p_{side}_mw"), ("q", kind, side, f"q_{side}_mvar")]
    parts = [
        pd.DataFrame({"element": net[kind].index, "value": net[f"res_{kind}"][column]}).assign(
            name=None, measurement_type=quantity, element_type=kind, side=side,
            std_dev=0.004 if quantity == "v" else 1.0,
        )
        for quantity, kind, side, column in locations
    ]  # fmt: skip
    return net, pd.concat(parts, ignore_index=True)


def corrupt_meters(meters, rng, bad_fraction, candidates=None):
    """Return noisy meters, and a mask of the bad ones."""
    candidates = np.arange(len(meters)) if candidates is None else candidates
    bad = np.isin(
        np.arange(len(meters)), rng.permutation(candidates)[: round(bad_fraction * len(candidates))]
    )
    errors = bad * rng.choice([-1, 1], len(bad)) * rng.uniform(20, 100, len(bad))
    noise = meters["std_dev"] * (rng.normal(size=len(bad)) + errors)
    return meters.assign(value=meters["value"] + noise), bad


def compute_angle_error(fit, net):
    """Return the 90th percentile, over the buses, of the absolute error in angle."""
    return np.quantile(abs(fit.params["va_degree"].values - net.res_bus["va_degree"].values), 0.9)


def measure_accuracy(
    net, meters, rng, replicate_count, bad_fraction, candidates=None, method="hellinger"
):
    """Return the cells of `ACCURACY_COLUMNS`. Ratios are to the fit of the good meters."""
    network, counts, ratios, converged = grid.from_pandapower(net), np.zeros(3), [], 0
    for _ in range(replicate_count):
        noisy, bad = corrupt_meters(meters, rng, bad_fraction, candidates)
        fit = grid.estimate(network, noisy, method=method)
        rejected = fit.outliers.values
        counts += (rejected & bad).sum(), rejected.sum(), bad.sum()
        converged += fit.converged
        try:
            good_meter_fit = grid.estimate(network, noisy[~bad], method="mle", shunts="load")
        except ValueError:
            # The good meters alone do not observe the network, so there is nothing to compare with.
            continue
        ratios.append(compute_angle_error(fit, net) / compute_angle_error(good_meter_fit, net))
    return (
        f"{counts[0] / counts[1]:.3f}" if counts[1] else "-", f"{counts[0] / counts[2]:.3f}",
        f"{np.median(ratios):.2f}", f"{max(ratios):.2f}",
        f"{np.sum(np.array(ratios) > 1.25)}/{len(ratios)}", f"{converged}/{replicate_count}",
    )  # fmt: skip


def get_replicate_count(case, effort):
    return max(round(REPLICATE_COUNTS[case] * effort), 1)


def run_accuracy(rng, effort):
    """5% bad meters on every case."""
    print_header("case", "meters", *ACCURACY_COLUMNS)
    for case in REPLICATE_COUNTS:
        net, meters = load_solved_case(case)
        print_row(
            case,
            len(meters),
            *measure_accuracy(net, meters, rng, get_replicate_count(case, effort), 0.05),
        )


def run_clean(rng, effort):
    """No bad meters: the error relative to least squares, and agreement with pandapower."""
    print_header(
        "case", "RMS angle error over least squares'", "largest gap to pandapower, degrees"
    )
    for case in SELECTED_CASES[:4]:
        net, meters = load_solved_case(case)
        squares = np.zeros(2)
        for _ in range(get_replicate_count(case, effort)):
            noisy, _ = corrupt_meters(meters, rng, 0.0)
            for k, method in enumerate(("hellinger", "mle")):
                angles = grid.estimate(net, noisy, method=method).params["va_degree"].values
                squares[k] += np.sum((angles - net.res_bus["va_degree"].values) ** 2)
        peer = build_pandapower_case(net, noisy)
        angles = grid.estimate(peer, method="mle").params["va_degree"].values
        estimation.estimate(peer, tolerance=1e-9)
        max_difference = abs(angles - peer.res_bus_est["va_degree"].values).max()
        print_row(case, f"{np.sqrt(squares[0] / squares[1]):.3f}", f"{max_difference:.0e}")


def run_harder(rng, effort):
    """Other measurement designs and contamination patterns."""
    print_header("setting", "case", *ACCURACY_COLUMNS)
    for case in SELECTED_CASES[1:4]:
        net, meters = load_solved_case(case)
        one_end = meters[~meters["side"].isin(["to", "lv"])]
        power = meters["measurement_type"] != "v"
        relative = meters.assign(std_dev=np.where(power, 0.1 + 0.01 * abs(meters["value"]), 0.002))
        zero = power & (meters["element_type"] == "bus") & (abs(meters["value"]) < 1e-6)
        virtual = relative.assign(std_dev=relative["std_dev"].mask(zero, 1e-6))
        line = net.line
        base = net.bus["vn_kv"][line["from_bus"]].values ** 2
        reactance = line["x_ohm_per_km"] * line["length_km"] / base
        shortest = abs(reactance).nsmallest(len(line) // 10).index
        short = np.flatnonzero(
            (meters["element_type"] == "line") & meters["element"].isin(shortest)
        )
        for setting, table, bad_fraction, candidates in (
            ("flows at one end, 5% bad", one_end, 0.05, None),
            ("25% bad on the shortest tenth of lines", meters, 0.25, short),
            ("σ of 1% of the reading, 5% bad", relative, 0.05, None),
            ("the same, with exact zero injections", virtual, 0.05, np.flatnonzero(~zero)),
            ("20% bad", meters, 0.2, None),
        ):
            print_row(
                setting,
                case,
                *measure_accuracy(
                    net, table, rng, get_replicate_count(case, effort / 2), bad_fraction, candidates
                ),
            )


def run_baselines(rng, effort):
    """The other methods on the same readings, 5% bad."""
    print_header("case", "method", *ACCURACY_COLUMNS)
    for case in SELECTED_CASES[1:3]:
        net, meters = load_solved_case(case)
        seed, count = rng.integers(2**31), get_replicate_count(case, effort)
        for method in ("hellinger", "lnr", "l1", "mle"):
            shared_rng = np.random.default_rng(seed)
            print_row(
                case, method, *measure_accuracy(net, meters, shared_rng, count, 0.05, method=method)
            )


def run_continental(rng, effort):
    """PEGASE-9241 with 10% bad meters. Peak memory is valid only if this part runs first."""
    print_header("meters", *ACCURACY_COLUMNS, "process peak, MB")
    net, meters = load_solved_case("case9241pegase")
    cells = measure_accuracy(net, meters, rng, max(round(8 * effort), 1), 0.1)
    print_row(len(meters), *cells, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)


def run_speed(rng, effort):
    """The time from a net to its verdicts, against pandapower's estimators."""
    print_speed_header("AC state estimation")
    for case, bad_fraction, peers in (
        ("case118", 0.0, ["wls"]),
        ("case118", 0.05, ["wls", "lp", "remove_bad_data"]),
        ("case300", 0.05, ["wls", "lp", "remove_bad_data"]),
        ("case1354pegase", 0.05, ["wls", "lp", "remove_bad_data"]),
        ("case2869pegase", 0.05, ["wls"]),
        ("case9241pegase", 0.1, []),
    ):
        net, meters = load_solved_case(case)
        noisy, bad = corrupt_meters(meters, rng, bad_fraction)
        net, label = (
            build_pandapower_case(net, noisy),
            f"{len(net.bus):,} buses, {bad_fraction:.0%} bad",
        )
        seconds, rejected = time_call(lambda net=net: grid.estimate(net).outliers.values)
        is_correct = (rejected != bad).sum() <= max(0.02 * bad.sum(), 1)
        for peer in peers:
            # Forked, so that it starts warm and can be stopped.
            with multiprocessing.get_context("fork").Pool(1) as pool:
                try:
                    peer_seconds, remark = pool.apply_async(time_peer, (net, peer)).get(
                        PEER_TIMEOUT
                    )
                except multiprocessing.TimeoutError:
                    peer_seconds, remark = PEER_TIMEOUT, ", stopped unfinished"
            print_speed_row(
                label, seconds, f"pandapower `{peer}`{remark}", peer_seconds, is_correct
            )
        if not peers:
            print_row(
                label, format_duration(seconds), "none", "", "", "yes" if is_correct else "no"
            )


def time_peer(net, peer):
    """Return the seconds that one of pandapower's estimators takes, and a remark on its result."""
    call, before = partial(estimation.estimate, net, algorithm=peer), len(net.measurement)
    if peer == "remove_bad_data":
        call = partial(estimation.remove_bad_data, net)
    start = time.perf_counter()
    call()
    first = time.perf_counter() - start
    if peer != "remove_bad_data":
        return time_call(call, warm_up=False)[0] if first < 1 else first, ""
    removed = before - len(net.measurement)
    return first, f", which removed {removed} meters" if removed else ", which failed"


def build_pandapower_case(net, meters):
    """Return a net with these meters, less the shunts' power, as pandapower's estimator wants."""
    net, meters = copy.deepcopy(net), meters.copy()
    for quantity, column in (("p", "p_mw"), ("q", "q_mvar")):
        shunt_power = net.res_shunt[column].groupby(net.shunt["bus"]).sum()
        selected = (meters["element_type"] == "bus") & (meters["measurement_type"] == quantity)
        meters.loc[selected, "value"] -= meters["element"][selected].map(shunt_power).fillna(0.0)
    net.measurement = meters[net.measurement.columns]
    return net


if __name__ == "__main__":
    parts = {
        f.__name__.removeprefix("run_"): f
        for f in (run_continental, run_accuracy, run_clean, run_harder, run_baselines, run_speed)
    }
    options = parse_arguments(__doc__, parts)
    warnings.filterwarnings("ignore", module="pandapower")
    logging.disable(logging.ERROR)
    for name in options.parts:
        parts[name](np.random.default_rng(options.seed), options.effort)
