"""Defines what the client and the server share: the route, the limits, and the HTTP status of each error."""

from ti_loader.errors import AccessError, BadValueError, NotFoundError, TILoaderError, UnavailableError
from ti_loader.storage.base import MissingOrForbiddenError

PATH = "/encode"
KEY_HEADER = "X-API-Key"
KEY_VARIABLE = "TI_LOADER_API_KEY"
VERSIONS_KEY = "versions"  # In the reply's safetensors metadata, as JSON.
MAX_BODY = 64 << 10
MAX_WINDOWS = 64  # Of one request, negative prompts included.
MAX_TRIGGERS = 256
QUEUE_SECONDS = 60  # How long a request may wait for its turn.

_ERRORS: dict[int, type[TILoaderError]] = {
    400: BadValueError,
    401: AccessError,
    404: NotFoundError,
    413: BadValueError,
    503: UnavailableError,
    504: UnavailableError,
}


class HttpRefusal(Exception):
    """An answer other than 200. Its message goes to the caller, so it names nothing of the server or other callers."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.status, self.message = status, message


def gone() -> HttpRefusal:
    """Return the refusal for a request whose caller has hung up. Nobody reads it, but the metrics count it."""
    return HttpRefusal(499, "The connection has closed.")


def status_of(error: TILoaderError) -> int:
    """Return the HTTP status for an error.

    If the store denies the server access, that is no fault of the caller's key, so it is never a 401. S3 may also
    answer so for a missing name, which gives a 404.
    """
    if isinstance(error, AccessError):
        return 404 if isinstance(error, MissingOrForbiddenError) else 502
    return next((status for status, kind in _ERRORS.items() if isinstance(error, kind)), 502)


def error_of(status: int, message: str) -> TILoaderError:
    """Return the error that the client raises for a status."""
    return _ERRORS.get(status, TILoaderError)(f"The server answered {status}: {message}")
