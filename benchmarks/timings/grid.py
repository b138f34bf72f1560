"""State estimation against pandapower, which runs in a separate environment."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def time_grid(rng, effort):
    """Run the part `speed` of benchmarks/grid.py."""
    seed = str(rng.integers(2**31))
    subprocess.run(
        [ROOT / "run", "grid", "benchmarks/grid.py", "speed", "--seed", seed], check=True
    )


PARTS = {"grid": time_grid}
