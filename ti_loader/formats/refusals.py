"""Why a file is not used. Each refusal has a kind, by which the skipped files of a folder are counted."""

from enum import StrEnum

from ti_loader.errors import BadValueError, TILoaderError


class RefusalKind(StrEnum):
    """The kinds of refusal. Each value completes a phrase such as "3 files ..."."""

    OTHER_MODEL = "for another model"
    NAME_TAKEN = "with a name that is taken"
    NO_EMBEDDING = "with no embedding inside"
    UNSUPPORTED = "of an unsupported kind"
    DAMAGED = "damaged or incomplete"
    TOO_LARGE = "too large"
    UNREADABLE = "that could not be opened"
    UNEXPECTED = "on which ti_loader failed"
    OTHER = "with an unusable name or values"


class UnusableFileError(BadValueError):
    """The error that a caller gets for a `Refusal`. Its message begins with the file's name."""

    def __init__(self, message: str, kind: RefusalKind = RefusalKind.OTHER) -> None:
        super().__init__(message)
        self.kind = kind


class Refusal(Exception):
    """Why a file cannot be used, from code that does not know its name. The reason completes "FILE ...".

    A `side_file` is one that people keep beside embeddings, such as a preview. A folder's reader passes over it.
    """

    def __init__(self, reason: str, kind: RefusalKind = RefusalKind.NO_EMBEDDING, *, side_file: bool = False) -> None:
        super().__init__(reason)
        self.kind, self.side_file = kind, side_file


def damaged(cause: str) -> Refusal:
    return Refusal(f"is damaged or cut short ({cause}). Download it again.", RefusalKind.DAMAGED)


def summary_of(error: Exception) -> str:
    """An error as one short line. Some libraries print whole tensors."""
    return " ".join(str(error).split())[:200] or type(error).__name__


class _Decoding:
    """Reports any error in its block as a damaged file. Zip, pickle, JSON, zlib and Pillow raise many kinds.

    Keep a `with decoding:` block to the library's calls, or a fault of ti_loader's own would be blamed on the file.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, Refusal | TILoaderError | MemoryError):
            raise damaged(summary_of(error)) from error


decoding = _Decoding()  # Every file enters it several times, and a `contextmanager` costs five times as much.
