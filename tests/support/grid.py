"""Helpers that several grid test modules share."""


def find_leaf_meters(case, meters, quantity="p"):
    """Return the four meters that measure the flow to the leaf bus."""
    on_line = (meters["element_type"] == "branch") & (meters["element"] == len(case.branches) - 1)
    at_ends = (meters["element_type"] == "bus") & meters["element"].isin([0, len(case.va) - 1])
    return meters.index[(on_line | at_ends) & (meters["measurement_type"] == quantity)]


def to_column_dict(table):
    return table.astype(object).where(table.notna(), None).to_dict("list")
