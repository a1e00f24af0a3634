"""What an export folder says of itself."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path, PureWindowsPath

from ti_loader.errors import AccessError, NotFoundError, TILoaderError, check_format
from ti_loader.onnx.names import INCOMING, MANIFEST_FILE

FORMAT = 2


@dataclass(frozen=True)
class Model:
    """One exported graph.

    Attributes:
        fused: How many nodes it has of each fused operator.
        error: Its relative error against PyTorch in float32, as measured at export.
        weights: The hash of the weights that it was written from, for each dtype they may be held in.
        base: The first id that `learned_vectors` stands for.
        longest: In int8, a window with a vector longer than this runs on the float32 graph. None if there is none.
    """

    fused: dict[str, int]
    error: float
    weights: dict[str, str] = field(default_factory=dict)
    base: int = 0
    longest: float | None = None


@dataclass(frozen=True)
class Manifest:
    """An export.

    Attributes:
        models: The graphs by subfolder.
        triggers: The embeddings that `input_ids` alone reaches.
        recipe: `"sd"` or `"sdxl"` if the graphs suffice to make what the pipeline takes.
        zero_negative: Whether the pipeline encodes a missing negative prompt as zeros.
        files: The SHA-256 of each file, by its path in the folder. Format 1 lists none.
    """

    dtype: str
    models: dict[str, Model]
    triggers: list[str] = field(default_factory=list)
    recipe: str | None = None
    zero_negative: bool = False
    files: dict[str, str] = field(default_factory=dict, repr=False)

    def write(self, folder: Path) -> None:
        (folder / MANIFEST_FILE).write_text(json.dumps({"format": FORMAT} | asdict(self), indent=2))

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        """The manifest of the folder's export. One that is still being moved into place counts as there."""
        try:
            return cls.from_file(folder / INCOMING / MANIFEST_FILE)
        except NotFoundError:
            return cls.from_file(folder / MANIFEST_FILE)

    @classmethod
    def from_file(cls, path: Path) -> "Manifest":
        try:
            fields = json.loads(path.read_bytes())
            check_format(f"The export in {path.parent}", version := fields.pop("format"), FORMAT)
            manifest = cls(**fields | {"models": {name: Model(**item) for name, item in fields["models"].items()}})
            if not manifest.models or (version > 1 and not manifest.files):
                raise ValueError("it lists no files")
            # The next export removes what this one lists, so no name may lead out of the folder.
            for name in (*manifest.models, *manifest.files.keys()):
                if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
                    raise ValueError(f"{name!r} is outside the folder")
        except (FileNotFoundError, NotADirectoryError) as error:
            raise NotFoundError(f"{path.parent} holds no export. Make one with `ti-loader export`.") from error
        except PermissionError as error:
            raise AccessError(f"{path} may not be read by this user. Give read access to the whole export.") from error
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise TILoaderError(f"{path} is damaged ({error}). Export again, to a new folder.") from error
        return manifest


def tokenizer_of(model: str) -> str:
    """The subfolder that holds the tokenizer of the model in another."""
    return model.replace("text_encoder", "tokenizer")
