"""The one-line diagram."""

import matplotlib.pyplot as plt

from hellingerpm.grid import estimate


def test_plot_marks_each_bad_meter(small_case):
    meters = small_case.simulate_meters(bad_fraction=0.05)
    positions = {bus: divmod(bus, 3) for bus in range(10)}
    for options in ({}, {"positions": positions}):
        ax = estimate(small_case.network, meters).plot(**options)
        (marks,) = [c for c in ax.collections if c.get_label().startswith("bad")]
        assert len(marks.get_offsets()) == meters["bad"].sum()
        plt.close(ax.figure)
