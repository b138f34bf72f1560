"""Reaction times of 18 subjects over ten days of short sleep, with a line for each subject."""

import hellingerpm as hpm

sleep = hpm.load_data("sleepstudy")
model = hpm.Model("Reaction ~ Days + (Days | Subject)", sleep)
fit = model.fit()
print(fit.summary(), end="\n\n")
print(sleep.assign(fitted=fit.fitted.values.round())[fit.outliers.values], end="\n\n")

table = hpm.compare({"Hellinger": fit, "REML": model.fit(method="mle")})
print(table["estimate"].to_pandas().T.round(2))
