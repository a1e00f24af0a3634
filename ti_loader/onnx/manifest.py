"""What an export folder says of itself."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ti_loader.errors import NotFoundError, TILoaderError, check_format

FORMAT = 1
MANIFEST_FILE = "manifest.json"


@dataclass(frozen=True)
class Model:
    """One exported graph.

    Attributes:
        fused: How many nodes it has of each fused operator.
        error: Its relative error against PyTorch in float32, as measured at export.
        weights: The hash of the weights that it was written from, for each dtype they may be held in.
        base: The first id that `learned_vectors` stands for.
    """

    fused: dict[str, int]
    error: float
    weights: dict[str, str] = field(default_factory=dict)
    base: int = 0


@dataclass(frozen=True)
class Manifest:
    """An export.

    Attributes:
        models: The graphs by subfolder.
        triggers: The embeddings that `input_ids` alone reaches.
        recipe: `"sd"` or `"sdxl"` if the graphs suffice to make what the pipeline takes.
        zero_negative: Whether the pipeline encodes a missing negative prompt as zeros.
    """

    dtype: str
    models: dict[str, Model]
    triggers: list[str] = field(default_factory=list)
    recipe: str | None = None
    zero_negative: bool = False

    def write(self, folder: Path) -> None:
        (folder / MANIFEST_FILE).write_text(json.dumps({"format": FORMAT} | asdict(self), indent=2))

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            fields = json.loads((folder / MANIFEST_FILE).read_bytes())
            check_format(f"The export in {folder}", fields.pop("format"), FORMAT)
            return cls(**fields | {"models": {name: Model(**item) for name, item in fields["models"].items()}})
        except (FileNotFoundError, NotADirectoryError) as error:
            raise NotFoundError(f"{folder} holds no export. Make one with `ti-loader export`.") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise TILoaderError(f"{folder / MANIFEST_FILE} is damaged ({error}). Export again.") from error


def tokenizer_of(model: str) -> str:
    """The subfolder that holds the tokenizer of the model in another."""
    return model.replace("text_encoder", "tokenizer")
