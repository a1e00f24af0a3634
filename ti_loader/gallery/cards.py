"""Builds the card that the gallery's page shows for one embedding."""

from collections.abc import Mapping, Sequence

from ti_loader.gallery.exhibits import Exhibit
from ti_loader.gallery.fitting import precision_of
from ti_loader.gallery.page import Card, Picture

# The metadata keys under which A1111, kohya, the model spec and ti_loader's trainer record the steps and the model.
_STEPS = ("step", "steps", "ss_steps", "ss_max_train_steps")
_BASE_MODEL = ("sd_checkpoint_name", "base_model", "ss_sd_model_name", "modelspec.architecture")
# The labels that a card shows in place of A1111's metadata keys.
_NAMES = {"step": "Step", "sd_checkpoint": "Base model's hash", "sd_checkpoint_name": "Base model"}
_WORDS_ON_CARD = 6
_VECTORS_IN_DETAIL = 16


def card_of(
    exhibit: Exhibit,
    pictures: Sequence[Picture],
    *,
    models: Sequence[str],
    nearest: Sequence[Sequence[str]] | None,
    badges: Sequence[str],
    note: str,
) -> Card:
    """The card for an exhibit.

    Args:
        exhibit: The embedding, with its title and its description.
        pictures: Its drawn pictures, or its preview.
        models: The names of the models that it fits.
        nearest: For each vector, the model's nearest words, the best first. None if there is no model to ask.
        badges: Labels to show after the exhibit's own, such as "exact copy".
        note: What the card says if it has no pictures.
    """
    embedding, words = exhibit.embedding, nearest or ()
    # The card gives each vector's nearest word before any vector's second, and no lone letter or sign.
    ranked = (word for rank in zip(*words, strict=True) for word in rank)
    best_first = dict.fromkeys(word for word in ranked if len(word) > 1 or not word.isascii())
    facts = {
        "Vectors": " + ".join(f"{rows} \N{MULTIPLICATION SIGN} {width}" for rows, width in embedding.shapes),
        "Fits": ", ".join(models) or "no known model",
        "Nearest": ", ".join(list(best_first)[:_WORDS_ON_CARD]),
        "Trained": _training(embedding.metadata),
        "File": exhibit.name if exhibit.name != exhibit.title else "",
    }
    details = {
        "Also fires as": ", ".join([*embedding.aliases, *embedding.row_triggers]),
        **exhibit.details,
        "Precision": precision_of(embedding),
        "Digest": embedding.digest[:12],
        **{f"Near vector {row}": ", ".join(found) for row, found in enumerate(words[:_VECTORS_IN_DETAIL], 1)},
    }
    # A metadata key that is also the name of a detail gets a trailing space below, so that both lines are shown.
    stored = {_NAMES.get(key, key): value for key, value in embedding.metadata.items()}
    return Card(
        exhibit.title,
        pictures,
        trigger=exhibit.trigger,
        description=exhibit.description,
        facts=_filled_in(facts),
        details=_filled_in(details | {f"{key} " if key in details else key: value for key, value in stored.items()}),
        badges=[*exhibit.badges, *badges],
        note=note,
        models=models,
        folder=exhibit.folder,
    )


def _filled_in(lines: Mapping[str, str]) -> dict[str, str]:
    """The lines whose value is not empty."""
    return {name: value for name, value in lines.items() if value}


def _training(metadata: Mapping[str, str]) -> str:
    """A line such as "900 steps on v1-5", with whichever of the two facts the metadata has."""
    steps, model = (next((metadata[key] for key in keys if metadata.get(key)), "") for keys in (_STEPS, _BASE_MODEL))
    steps = "" if steps == "0" else steps  # Tools that merge embeddings write 0 steps.
    return " ".join(filter(None, [steps and f"{steps} steps", model and f"on {model}"]))
