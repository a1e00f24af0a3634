"""Makes one embedding from several, by joining or blending their weighted vectors."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING

import torch

from ti_loader.embedding import Embedding
from ti_loader.errors import BadValueError
from ti_loader.prompts.entries import widths_of
from ti_loader.sources import Source
from ti_loader.sources.single import read_one
from ti_loader.storage.memory import is_data

if TYPE_CHECKING:
    from boto3 import Session

_LARGEST_FLOAT32 = torch.finfo(torch.float32).max


def merge(
    sources: Source | Iterable[Source],
    trigger: str,
    *,
    weights: Sequence[float] | None = None,
    blend: bool = False,
    boto3_session: "Session | None" = None,
) -> Embedding:
    """Join or blend embeddings of one kind of model. With one source and its weight, scale that embedding.

    Args:
        sources: One source or several, each with one embedding. Their triggers may be the same, as those of two
            checkpoints of one run are.
        trigger: The new embedding's trigger.
        weights: What each source's vectors are multiplied by. They are used as given, and may be negative.
            By default a join leaves the vectors as they are, and a blend takes their mean.
        blend: Add the vectors up, row by row, instead of putting them one after another. A shorter embedding adds
            nothing to the rows that it lacks.
        boto3_session: The session for S3. By default, boto3's usual settings apply.

    Returns:
        An embedding of float32 vectors, whose metadata names what it was made from.

    Raises:
        TILoaderError: A source cannot be read, two are for different models, the weights are not one number for
            each source, or the result is too large for float32.

    Example:
        >>> merge(["ink.pt", "neon.pt"], "<ink-neon>", weights=[0.7, 0.3], blend=True).save("ink-neon.safetensors")
        PosixPath('ink-neon.safetensors')
    """
    if isinstance(sources, Mapping):
        raise BadValueError("sources is a dict. Give a list of sources, and their weights as weights=[...].")
    is_several = isinstance(sources, Iterable) and not isinstance(sources, str | torch.Tensor) and not is_data(sources)
    given: list[Source] = list(sources) if is_several else [sources]  # type: ignore[arg-type, list-item]
    if not given:
        raise BadValueError("There is nothing to merge. Give at least one source.")
    factors = _checked_weights(weights, len(given), 1 / len(given) if blend else 1)
    embeddings = [read_one(source, boto3_session) for source in given]
    _check_one_model(embeddings)
    parts = {}
    for index, encoder in enumerate(embeddings[0].encoders):
        scaled = [found.vectors[index].float() * factor for found, factor in zip(embeddings, factors, strict=True)]
        parts[encoder] = torch.nn.utils.rnn.pad_sequence(scaled).sum(1) if blend else torch.cat(scaled)
        if not parts[encoder].isfinite().all():
            raise BadValueError(
                f"With the weights {factors}, the result holds values that are too large for float32. Give smaller "
                "weights, or check that no source's training diverged."
            )
    return Embedding(trigger, parts, metadata=_facts(embeddings, factors, blend))


def _checked_weights(weights: Sequence[float] | None, count: int, default: float) -> list[float]:
    """One float for each of `count` sources. With no weights given, each gets `default`."""
    if weights is None:
        return [default] * count
    weights = weights.tolist() if hasattr(weights, "tolist") else weights  # An array or a tensor.
    if not isinstance(weights, Sequence) or len(weights) != count:
        found = f"a list of {len(weights)}" if isinstance(weights, list | tuple) else "not a list"
        raise BadValueError(f"weights is {found}, and there are {count} source(s). List one weight for each.")
    for place, weight in enumerate(weights, 1):
        # The size is compared first, because Python can neither convert nor print a huge integer.
        if isinstance(weight, Real) and abs(weight) > _LARGEST_FLOAT32:
            raise BadValueError(f"Weight {place} is too large for float32. Give numbers such as 0.7 and 0.3.")
        if not isinstance(weight, Real) or math.isnan(weight):
            raise BadValueError(f"Weight {place} is not a number. Give numbers such as 0.7 and 0.3.")
    return list(map(float, weights))


def _check_one_model(embeddings: Sequence[Embedding]) -> None:
    """Refuse embeddings that differ in their encoders or their widths."""

    def widths(found: Embedding) -> str:
        return " + ".join(f"{width} ({name})" for name, width in widths_of(found).items())

    first = embeddings[0]
    if other := next((found for found in embeddings if widths(found) != widths(first)), None):
        raise BadValueError(
            f"{other.label} has width {widths(other)}, but {first.label} has {widths(first)}. "
            "Merge embeddings that were made for the same kind of model."
        )


def _facts(embeddings: Sequence[Embedding], factors: Sequence[float], blend: bool) -> dict[str, str]:
    """The result's metadata: what it was made from, and the base model if all sources name the same one."""
    terms = [f"{factor:g} * {found.trigger}" for found, factor in zip(embeddings, factors, strict=True)]
    facts = {"merged_from": (" + " if blend else ", ").join(terms)}
    models = {found.metadata.get("base_model", "") for found in embeddings}
    return facts | ({"base_model": model} if len(models) == 1 and (model := models.pop()) else {})
