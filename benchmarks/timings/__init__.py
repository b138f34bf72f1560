"""The parts of the speed benchmark. Each module has `PARTS`, functions of (rng, effort)."""
