"""Classic data sets of robust statistics, as R's robustbase, MASS, lme4 and datasets distribute them."""
# ruff: noqa: E501

from importlib.resources import files

import pandas as pd

SOURCES = {
    "stars": "The CYG OB1 star cluster. Rousseeuw & Leroy (1987), Robust Regression and Outlier Detection, p. 27.",
    "stackloss": "Brownlee (1965), Statistical Theory and Methodology in Science and Engineering, pp. 491-500.",
    "newcomb": "Newcomb's passage times of light. Stigler (1977), Annals of Statistics 5, 1055-1098.",
    "telef": "International telephone calls from Belgium. Rousseeuw & Leroy (1987), p. 26.",
    "hbk": "Hawkins, Bradu & Kass (1984), Technometrics 26, 197-208.",
    "wood": "Draper & Smith (1966), p. 227, as altered by Rousseeuw & Leroy (1987), p. 243.",
    "hills": "Scottish hill races. Atkinson (1986), Statistical Science 1, 397-402.",
    "delivery": "Montgomery & Peck (1982), p. 116; Rousseeuw & Leroy (1987), p. 155.",
    "chem": "Copper in flour. Analytical Methods Committee (1989), The Analyst 114, 1693-1702.",
    "epilepsy": "Thall & Vail (1990), Biometrics 46, 657-671.",
    "foodstamp": "Stefanski, Carroll & Ruppert (1986), Biometrika 73, 413-424; survey by Rizek (1978).",
    "sleepstudy": "Reaction times under sleep restriction. Belenky et al. (2003), Journal of Sleep Research 12, 1-12.",
    "cbpp": "Contagious bovine pleuropneumonia in Ethiopian herds. Lesnoff et al. (2004), Preventive Veterinary Medicine 64, 27-40.",
    "mariokart": "A week of eBay auctions of the game Mario Kart (2009), as R's package openintro distributes them.",
}  # fmt: skip
_ALIASES = {"telephone": "telef", "telephone_calls": "telef"}


def load_data(name: str) -> pd.DataFrame:
    """Return a bundled data set.

    Parameters
    ----------
    name : str
        "stars", "stackloss", "newcomb", "telef" (also "telephone" or "telephone_calls"), "hbk",
        "wood", "hills", "delivery", "chem", "epilepsy", "foodstamp", "sleepstudy", "cbpp" or
        "mariokart".

    Returns
    -------
    pandas.DataFrame
        A new table, whose ``attrs["source"]`` credits the original publication.
    """
    name = _ALIASES.get(name, name)
    if name not in SOURCES:
        raise ValueError(f"name must be one of {', '.join(map(repr, SOURCES))}; got {name!r}.")
    with (files(__name__) / f"{name}.csv").open() as file:
        frame = pd.read_csv(file)
    frame.attrs["source"] = SOURCES[name]
    return frame
