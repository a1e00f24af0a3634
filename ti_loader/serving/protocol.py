"""What the client and the server agree on."""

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


class Refusal(Exception):
    """An answer other than 200. Its message goes to the caller, so it names nothing of the server or other callers."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.status, self.message = status, message


def gone() -> Refusal:
    """What the metrics count for a request that was dropped because its caller had hung up."""
    return Refusal(499, "The connection has closed.")


def status_of(error: TILoaderError) -> int:
    """A store that refuses the server is no fault of the caller's key. S3 may answer so for a missing name."""
    if isinstance(error, AccessError):
        return 404 if isinstance(error, MissingOrForbiddenError) else 502
    return next((status for status, kind in _ERRORS.items() if isinstance(error, kind)), 502)


def error_of(status: int, message: str) -> TILoaderError:
    return _ERRORS.get(status, TILoaderError)(f"The server answered {status}: {message}")
