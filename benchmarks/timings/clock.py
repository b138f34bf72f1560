"""Wall-clock times of Python and R calls, and the table rows that compare them."""

import time

import numpy as np
from peers import run_r
from report import print_header, print_row

# A call is repeated for about this many seconds, and its median time counts.
MIN_TIMING_SECONDS = 0.6

_R_TIMER = """
work <- function() {{ {code} }}
times <- c(); began <- Sys.time()
repeat {{
  start <- Sys.time(); answer <- work()
  times <- c(times, as.double(Sys.time() - start, units = "secs"))
  spent <- as.double(Sys.time() - began, units = "secs")
  if (spent > {budget} && (length(times) > 2 || times[1] > 3)) break
}}
c(median(times), answer)
"""


def time_call(function, warm_up=True):
    """Return the median seconds of ``function()``, after a warm-up call, and its result."""
    if warm_up:
        function()
    times, loop_start = [], time.perf_counter()
    while time.perf_counter() - loop_start < MIN_TIMING_SECONDS or (
        len(times) < 3 and times[0] < 3
    ):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return float(np.median(times)), result


def time_r_code(code, X, y):
    """Return the median seconds of R code that sees `X` and `y`, and its numeric result."""
    (result,) = run_r(_R_TIMER.format(code=code, budget=MIN_TIMING_SECONDS), [(X, y)])
    return float(result[0]), result[1:]


def print_speed_header(title):
    """Start a table of `print_speed_row` rows."""
    print_header(title, "Ours", "Peer", "Its time", "Ratio", "Correct")


def print_speed_row(label, seconds, peer, peer_seconds, is_correct):
    """Print both times, their ratio, and whether the result is correct."""
    ratio = peer_seconds / seconds
    ratio_text = f"{ratio:,.0f}" if ratio >= 100 else ratio
    print_row(
        label,
        format_duration(seconds),
        peer,
        format_duration(peer_seconds),
        ratio_text,
        "yes" if is_correct else "**NO**",
    )


def format_duration(seconds):
    """Return a time to three digits, with its unit."""
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"
