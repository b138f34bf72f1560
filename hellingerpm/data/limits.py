"""The limit on the size of a dense design."""

MAX_COLUMNS = 2000


class DesignSizeError(ValueError):
    """A design has more than `MAX_COLUMNS` columns."""


def check_column_count(column_count: int) -> None:
    """Raise a `DesignSizeError` for a design that is too wide. Call it before building one."""
    if column_count > MAX_COLUMNS:
        raise DesignSizeError(
            f"The design has {column_count:,} columns; the limit is {MAX_COLUMNS:,}."
        )
