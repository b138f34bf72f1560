"""The parts of a saved fit that `load_fit` reads."""
