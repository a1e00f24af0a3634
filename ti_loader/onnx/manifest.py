"""Reads and writes `manifest.json`, which describes an export and lists the checksums of its files."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path, PureWindowsPath

from ti_loader.errors import AccessError, NotFoundError, TILoaderError, check_format
from ti_loader.onnx.names import INCOMING, MANIFEST_FILE

FORMAT = 2


@dataclass(frozen=True)
class ModelRecord:
    """What a manifest records about one exported model.

    Attributes:
        fused: How many nodes the graph has of each fused operator.
        error: Its relative error against PyTorch in float32, as measured at export.
        weights: The hash of the PyTorch weights that it was written from, for each dtype in which a pipeline may hold
            them.
        base: The first token id past the vocabulary. Id `base + i` reads row `i` of the input `learned_vectors`.
        longest: The greatest length (L2 norm) of a vector that the int8 graph takes. A window with a longer one needs
            the float32 graph. It is None if the export has no such second graph.
    """

    fused: dict[str, int]
    error: float
    weights: dict[str, str] = field(default_factory=dict)
    base: int = 0
    longest: float | None = None


@dataclass(frozen=True)
class Manifest:
    """The description of an export, which `export` returns and saves as `manifest.json`.

    Attributes:
        dtype: `"float32"`, `"float16"` or `"int8"`.
        models: Each exported model, by the name of its subfolder, such as `"text_encoder"`.
        triggers: The embeddings that were loaded at export. The graphs hold their vectors, so `input_ids` alone reaches
            them.
        recipe: `"sd"` or `"sdxl"` if the graphs alone can make all the conditioning that the pipeline takes. Otherwise
            None.
        zero_negative: Whether the pipeline encodes a missing negative prompt as zeros.
        files: The SHA-256 of each file, by its path in the folder. A manifest of format 1 lists none.

    Example:
        >>> manifest = export(pipe, "encoder")
        >>> manifest.dtype, list(manifest.models)
        ('float32', ['text_encoder'])
    """

    dtype: str
    models: dict[str, ModelRecord]
    triggers: list[str] = field(default_factory=list)
    recipe: str | None = None
    zero_negative: bool = False
    files: dict[str, str] = field(default_factory=dict, repr=False)


def write_manifest(manifest: Manifest, folder: Path) -> None:
    """Save a manifest as `manifest.json` in the folder."""
    (folder / MANIFEST_FILE).write_text(json.dumps({"format": FORMAT} | asdict(manifest), indent=2))


def read_manifest(folder: Path) -> Manifest:
    """Read the manifest of the folder's export. A finished export that is still moving into place counts."""
    try:
        return read_manifest_file(folder / INCOMING / MANIFEST_FILE)
    except NotFoundError:
        return read_manifest_file(folder / MANIFEST_FILE)


def read_manifest_file(path: Path) -> Manifest:
    """Read and validate one manifest file. Raises `NotFoundError` if there is none."""
    try:
        fields = json.loads(path.read_bytes())
        check_format(f"The export in {path.parent}", version := fields.pop("format"), FORMAT)
        manifest = Manifest(
            **fields | {"models": {name: ModelRecord(**item) for name, item in fields["models"].items()}}
        )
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
    """Return the name of the tokenizer's subfolder, given that of its text encoder."""
    return model.replace("text_encoder", "tokenizer")
