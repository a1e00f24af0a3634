"""A source that must hold exactly one embedding, whose trigger does not matter."""

import os
from typing import TYPE_CHECKING

from ti_loader.arrays import is_array_or_tensor
from ti_loader.embedding import Embedding
from ti_loader.errors import BadValueError
from ti_loader.formats.limits import MAX_FILE
from ti_loader.sources import Source, read_embeddings
from ti_loader.storage.memory import DataBlob, is_data

if TYPE_CHECKING:
    from boto3 import Session

UNNAMED = "<unnamed>"


def read_one(source: Source, session: "Session | None" = None) -> Embedding:
    """The one embedding of a source. One that has no trigger, such as a bare tensor, is called `<unnamed>`."""
    if is_array_or_tensor(source):
        return Embedding(UNNAMED, source)
    if is_data(source):
        source = DataBlob(source, MAX_FILE).as_file()  # It may be read twice.
    try:
        embeddings = read_embeddings(source, boto3_session=session)
    except BadValueError:  # If the trigger was not what it lacked, the same refusal is raised again.
        embeddings = read_embeddings({UNNAMED: source}, boto3_session=session)
    if len(embeddings) != 1:
        where = os.fspath(source) if isinstance(source, str | os.PathLike) else "The data"
        raise BadValueError(
            f"{where} holds {len(embeddings)} embeddings, and one is needed. Give the file of a single embedding."
        )
    return embeddings[0]
