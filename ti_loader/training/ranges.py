"""Checks that a number which the caller gave lies in the range that training can use."""

from ti_loader.errors import BadValueError

MAX_SIZE = 8192  # The longest side of a training picture, in pixels.
_LONGEST_QUOTED = 10**24  # Python refuses to print an integer with thousands of digits.


def check_whole_number(name: str, value: object, least: int, most: int) -> None:
    """Refuse a value that is not an `int` from `least` to `most`. `name` is the argument's name, for the message."""
    if type(value) is not int or not least <= value <= most:
        raise BadValueError(f"{name} is {_quoted(value)}. Pass a whole number from {_bound(least)} to {_bound(most)}.")


def check_number(name: str, value: object, least: float, most: float, *, usual: float) -> None:
    """Refuse a value that is not a number from `least` to `most`. The message suggests the `usual` value."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most:
        raise BadValueError(f"{name} is {_quoted(value)}. Pass a number from {least:g} to {most:g}, such as {usual:g}.")


def _quoted(value: object) -> str:
    if isinstance(value, int) and abs(value) >= _LONGEST_QUOTED:
        return "a number of more than 24 digits"
    return f"{value!r:.30}"


def _bound(value: int) -> str:
    return f"{value:,}" if abs(value) < _LONGEST_QUOTED else f"{value:.0e}"
