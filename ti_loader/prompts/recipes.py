"""Describes which text encoders each family of models has and reads, and which embeddings fit those encoders."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ti_loader.errors import BadValueError

Part = Literal["clip_l", "clip_g", "t5"]
EncoderKind = Literal["clip", "projected clip", "t5"]


@dataclass(frozen=True)
class Role:
    """What one text encoder does in a pipeline.

    Attributes:
        part: The part of an embedding that it takes.
        suffix: What follows `text_encoder` and `tokenizer` in the pipeline's names for them, such as `_2`.
        kind: The class of model. A projected CLIP has a linear layer after its pooled vector.
        states: Which hidden states the denoiser attends to. `"last"` is the last layer's, after the final norm.
            `"penultimate"` is those of the layer before, with no norm. `clip_skip` moves either further back.
        pooled: The output that goes into the pooled vector, if any.
    """

    part: Part
    suffix: str
    kind: EncoderKind
    states: Literal["last", "penultimate"] | None = None
    pooled: Literal["pooler_output", "text_embeds"] | None = None

    @property
    def name(self) -> str:
        return f"text_encoder{self.suffix}"

    def is_masked(self, config: Mapping[str, object]) -> bool:
        """Whether padding is hidden from attention. Only SD 1.x and 2.x heed the encoder's `use_attention_mask`."""
        return self in SD.roles and bool(config.get("use_attention_mask"))

    def layers_left_out(self, clip_skip: int | None) -> int:
        """Return how many of the encoder's last layers are skipped when its states are read."""
        if self.kind == "t5" or self.states is None:
            return 0
        return (clip_skip or 0) + (self.states == "penultimate")


@dataclass(frozen=True)
class Recipe:
    """The text encoders of one family of models, and what the family reads from each.

    All families join the outputs in the same way. The CLIP encoders' states are concatenated along their width, T5's
    positions follow CLIP's, and the pooled vectors are concatenated.

    Attributes:
        name: The family's name, or `UNKNOWN`.
        roles: Its encoders. The first reads `prompt`, the second `prompt_2`, and so on.
        many_windows: Whether the denoiser attends to any number of CLIP windows. A UNet does.
    """

    name: str
    roles: tuple[Role, ...]
    many_windows: bool


_SDXL_G = Role("clip_g", "_2", "projected clip", "penultimate", "text_embeds")
SD = Recipe("sd", (Role("clip_l", "", "clip", "last"),), many_windows=True)
SDXL = Recipe("sdxl", (Role("clip_l", "", "clip", "penultimate"), _SDXL_G), many_windows=True)
REFINER = Recipe("sdxl", (_SDXL_G,), many_windows=True)
SD3 = Recipe(
    "sd3",
    (Role("clip_l", "", "projected clip", "penultimate", "text_embeds"), _SDXL_G, Role("t5", "_3", "t5", "last")),
    many_windows=False,
)
FLUX = Recipe(
    "flux", (Role("clip_l", "", "clip", pooled="pooler_output"), Role("t5", "_2", "t5", "last")), many_windows=False
)
UNKNOWN = "unknown"
_CLIP_WIDTHS = (768, 1024, 1280)


def recipe_for(kinds: dict[str, EncoderKind], *, has_others: bool = False) -> Recipe:
    """Return the recipe for a pipeline whose encoders have these kinds, by suffix.

    If they match no family, the recipe is called `UNKNOWN`, and its roles read no states. `has_others` says that the
    pipeline also has an encoder of a class that takes no embeddings, which rules out every family.
    """
    for recipe in () if has_others else (SD, SDXL, REFINER, SD3, FLUX):
        wanted = {role.suffix: role.kind for role in recipe.roles}
        if wanted == (kinds | {"_3": "t5"} if recipe is SD3 else kinds):  # SD3 can run without its T5.
            return recipe
    clips = [suffix for suffix, kind in kinds.items() if kind != "t5"]
    roles = [
        Role("t5" if kind == "t5" else "clip_g" if clips.index(suffix) else "clip_l", suffix, kind)
        for suffix, kind in kinds.items()
    ]
    return Recipe(UNKNOWN, tuple(roles), many_windows=False)


class Socket(NamedTuple):
    """What one text encoder needs of an embedding.

    Attributes:
        part: The part that it takes, such as `clip_l`.
        width: The width that the part's vectors must have.
        optional: Whether an embedding may lack that part. The encoder then reads the trigger as text.
    """

    part: Part
    width: int
    optional: bool


def fit(label: str, widths: Mapping[str, int], sockets: Sequence[Socket]) -> list[int | None]:
    """Return for each socket the index of the embedding's part that it takes, or None if it gets none.

    `widths` gives the width of each part by its name, and `label` names the embedding in the error. An embedding is
    refused if a required socket stays empty or a part finds no socket. The exception is the SDXL refiner, which has no
    use for the first part of an SDXL embedding.
    """
    taken: list[int | None] = [None] * len(sockets)
    is_refiner = [socket.part for socket in sockets] == ["clip_g"] and list(widths) == ["clip_l", "clip_g"]
    wanted = list(enumerate(widths.items()))[is_refiner:]
    for part, (name, width) in wanted:
        free = [index for index, socket in enumerate(sockets) if taken[index] is None and _takes(socket, name, width)]
        if free:
            taken[min(free, key=lambda index: sockets[index].part != name)] = part
    empty = [socket for socket, part in zip(sockets, taken, strict=True) if part is None]
    if len(sockets) - len(empty) < len(wanted) or not all(socket.optional for socket in empty):
        found = " + ".join(f"{width}{' (T5)' * (name == 't5')}" for name, width in widths.items())
        needed = " + ".join(f"{socket.width}{' (T5)' * (socket.part == 't5')}" for socket in sockets)
        some = ", or some of those" if len(sockets) > 1 and sockets[0].optional else ""
        raise BadValueError(
            f"{label} has width {found}, but this pipeline needs {needed}{some}. It was made for another model: "
            "use a version trained for this one."
        )
    return taken


def _takes(socket: Socket, name: str, width: int) -> bool:
    """Tell whether a socket can take a part.

    Most files do not name their parts, so the width decides. But a part named `t5` never goes to CLIP, and another part
    with the width of a real CLIP never goes to T5.
    """
    if socket.part == "t5":
        return width == socket.width and (name == "t5" or width not in _CLIP_WIDTHS)
    return width == socket.width and name != "t5"
