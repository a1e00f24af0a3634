"""The `export` and `serve` commands."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from ti_loader.cli import _options, _output
from ti_loader.errors import BadValueError

if TYPE_CHECKING:
    from ti_loader.onnx import Manifest


def register(commands: _options.Commands) -> None:
    parser = _options.command(commands, "export", export)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    _options.add_model(parser)
    _options.add_embeddings(parser)
    parser.add_argument("--dtype", choices=["float32", "float16", "int8"], default="float32")
    parser.add_argument("--triton", action="store_true", help="also write a Triton model repository")
    _options.add_json(parser)

    parser = _options.command(commands, "serve", serve)
    parser.add_argument("folder", metavar="EXPORT", type=Path)
    _options.add_registry(parser)
    _options.add_syntax(parser)
    parser.add_argument("--host", default="127.0.0.1", help="any other needs --keys, or a key in TI_LOADER_API_KEY")
    parser.add_argument("--keys", metavar="FILE", type=Path, help="JSON from each API key's SHA-256 to its namespace")
    parser.add_argument("--gpus", type=_options.count, default=0, help="how many to use (default: the CPU)")
    for name, kind, default, text in (
        ("--port", int, 8000, "the port"),
        ("--workers", _options.count, 1, "processes for each GPU, or for the CPU"),
        ("--max-batch", _options.count, 32, "requests encoded together"),
        ("--max-queue", _options.count, 256, "requests in hand before the next gets 503"),
        ("--cache-size", int, 64, "windows whose results each worker keeps"),
        ("--refresh-seconds", float, 30, "how soon a moved alias is seen"),
    ):
        parser.add_argument(name, type=kind, default=default, help=f"{text} (default: {default})")


def show_manifest(manifest: "Manifest", *, as_json: bool = False) -> None:
    rows = [
        {"model": name, "dtype": manifest.dtype, "fused": model.fused, "error": model.error}
        | ({} if as_json else {"difference from PyTorch": f"{model.error:.1e}"})
        for name, model in manifest.models.items()
    ]
    _output.show(rows, ["model", "dtype", "fused", "difference from PyTorch"], as_json=as_json)


def export(arguments: argparse.Namespace) -> None:
    """Export a model's CLIP text encoders to ONNX, with fused attention."""
    from ti_loader import onnx
    from ti_loader.cli._model_option import open_model

    pipe = open_model(arguments.model, clip_only=True)
    if arguments.embedding:
        pipe.load_textual_inversion_embeddings(arguments.embedding)
    show_manifest(onnx.export(pipe, arguments.folder, arguments.dtype, triton=arguments.triton), as_json=arguments.json)


def serve(arguments: argparse.Namespace) -> None:
    """Serve an export over HTTP, with embeddings from a registry."""
    from ti_loader.serving import server
    from ti_loader.serving.settings import ServerSettings

    if arguments.keys and arguments.namespace is not None:
        raise BadValueError("--keys gives each key its namespace, so --namespace cannot go with it. Leave one out.")
    registry = _options.open_registry(arguments, refresh_seconds=arguments.refresh_seconds)
    names = "folder", "host", "port", "keys", "gpus", "workers", "max_batch", "max_queue", "cache_size", "syntax"
    server.serve(ServerSettings(registry=registry, **{name: getattr(arguments, name) for name in names}))
