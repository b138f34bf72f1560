"""Command-line options and Markdown table output for the benchmarks."""

import argparse

import numpy as np


def parse_arguments(description, parts, default_effort=1.0):
    """Parse the options that every benchmark takes."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "parts", nargs="*", choices=list(parts), help="the parts to run; default all"
    )
    parser.add_argument("--seed", type=int, default=2027)
    parser.add_argument(
        "--effort", type=float, default=default_effort, help="multiplies the replicates"
    )
    options = parser.parse_args()
    options.parts = options.parts or list(parts)
    return options


def run_parts(description, parts):
    """Run the `parts` that the command line selects, each with a newly seeded generator."""
    options = parse_arguments(description, parts)
    for name in options.parts:
        parts[name](np.random.default_rng(options.seed), options.effort)


def print_header(*names):
    """Print the header of a table with the columns `names`."""
    print("\n| " + " | ".join(names) + " |\n" + "|---" * len(names) + "|", flush=True)


def print_row(*cells):
    """Print a row, with numbers to three digits."""
    text = [f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells]
    print("| " + " | ".join(text) + " |", flush=True)
