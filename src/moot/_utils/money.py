"""Money as Moot keeps it: a whole number of billionths, so that sums are exact."""

from decimal import Context, Decimal, InvalidOperation

_EXACT = Context(prec=40)  # The author's code may have changed the thread's own context.


def billionths(amount: object, what: str, most: int) -> int:
    """Convert a number, or its text. A float counts as the digits that it prints as.

    Raises:
        ValueError: The amount is no number, is negative or is above `most`.
    """
    try:
        exact = Decimal(str(amount))
    except InvalidOperation:
        exact = Decimal("NaN")
    if not (exact.is_finite() and 0 <= exact <= most):
        raise ValueError(f"{what} must be a number from 0 to {most}, not {str(amount)[:40]!r}")
    return round(exact.scaleb(9, _EXACT))


def money_text(amount: int) -> str:
    """Write billionths as a decimal number, with two decimals or as many more as it has."""
    whole, rest = divmod(amount, 10**9)
    return f"{whole}.{f'{rest:09}'.rstrip('0'):0<2}"
