"""State estimation on IEEE 118 with gross errors in 5% of the meters. Needs the `grid` extra."""

import numpy as np
import pandapower as pp
from pandapower import networks

import hellingerpm as hpm

net = networks.case118()
pp.runpp(net, numba=False)
true_state = net.res_bus

rng = np.random.default_rng(1)
meters = hpm.grid.simulate(
    net, true_state["va_degree"], true_state["vm_pu"], sigma=1.0, random_seed=rng
)
bad = rng.random(len(meters)) < 0.05
errors = rng.choice([-1, 1], len(meters)) * rng.uniform(20, 100, len(meters))
meters["value"] += bad * errors * meters["std_dev"]

fit = hpm.grid.estimate(net, meters)
print(fit.summary(), end="\n\n")
print(fit.meters.query("verdict != 'good'").head().round(3).to_string(), end="\n\n")

print(f"Of {bad.sum()} bad meters:")
for method in ("hellinger", "lnr", "l1", "mle"):
    method_fit = hpm.grid.estimate(net, meters, method=method)
    rejected = method_fit.outliers.values
    max_error = abs(method_fit.params["va_degree"].values - true_state["va_degree"]).max()
    print(
        f"  {method:9} finds {(rejected & bad).sum():2} and rejects {(rejected & ~bad).sum()} good "
        f"ones; its largest angle error is {max_error:.2f} degrees"
    )

fit.plot().figure.savefig("power_grid.png", dpi=130)
print("\nThe diagram is in power_grid.png.")
