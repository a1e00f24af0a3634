"""The size limits of a file that is read. The largest public embedding has 230 vectors and is under 4 MB."""

from ti_loader.formats.refusals import Refusal, RefusalKind

MAX_FILE = 64 << 20  # Of a larger safetensors file, only the header and the embeddings are read.
MAX_INFLATED = 64 << 20
MAX_JSON = 16 << 20
MAX_PIXELS = 4096 * 4096
MAX_FACTS, MAX_FACT = 128, 512  # The entries of a file's metadata that are kept, and the characters of each.
MAX_EMBEDDINGS = 4096
MAX_VALUES = 16 << 20
MAX_NESTING = 32
MAX_PICKLE_ITEMS = 200_000


def check(what: str, found: int, limit: int, *, side_file: bool = False) -> None:
    """Refuse a file in which `found` is past `limit`. `what` begins the sentence, as in "its size is"."""
    if found > limit:
        raise Refusal(
            f"is too large for an embedding: {what} {found:,}, and the limit is {limit:,}. "
            "Check that it is not a full checkpoint or a LoRA.",
            RefusalKind.TOO_LARGE,
            side_file=side_file,
        )
