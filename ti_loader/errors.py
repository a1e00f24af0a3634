"""What ti_loader raises. A message gives the subject, what was found and the way out."""

from collections.abc import Iterator
from contextlib import contextmanager


class TILoaderError(Exception):
    """The base class of every refusal."""


class BadValueError(TILoaderError, ValueError):
    """A value cannot be used: a clash, a wrong width, a damaged file, an argument of the wrong type."""


class NotFoundError(TILoaderError, FileNotFoundError):
    """A file, key, name or version does not exist."""


class AccessError(TILoaderError, PermissionError):
    """The store refused these credentials."""


class UnavailableError(TILoaderError, ConnectionError):
    """The store or server cannot be reached, or is overloaded. Trying again later may work."""


class MissingExtraError(TILoaderError, ImportError):
    """A feature needs an extra that is not installed."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports of an optional feature, so that a missing package names its extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs the package {error.name!r}, which comes with the {extra!r} extra. "
            f"Install ti-loader[{extra}]; in a clone, run: pip install '.[{extra}]'"
        ) from error


def check_format(subject: str, found: object, newest: int) -> None:
    """Refuse stored data whose format version this release does not know."""
    if type(found) is not int or not 1 <= found <= newest:
        raise TILoaderError(
            f"{subject} has format version {found!r}, and this release reads versions up to {newest}. "
            "Upgrade ti-loader."
        )
