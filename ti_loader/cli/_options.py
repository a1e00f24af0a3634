"""Options that several commands share."""

import argparse
import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ti_loader.embedding import Embedding
    from ti_loader.registry import Registry

type Commands = argparse._SubParsersAction[argparse.ArgumentParser]  # noqa: SLF001
type Run = Callable[[argparse.Namespace], int | None]  # A command. It may return an exit code.
MAX_SIDE = 8192
SOURCE = "a file, a folder, s3://bucket/key or hf://owner/repo"
ONE_SOURCE = "a file, s3://bucket/key, hf://owner/repo, or a registry's '<name@version>'"
MODEL = "a diffusers model's folder or Hub id, a checkpoint file, or 'toy' for the built-in one"


def command(commands: Commands, name: str, run: Run) -> argparse.ArgumentParser:
    """Add a command. The docstring of `run` is its help."""
    parser = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
    parser.set_defaults(run=run)
    return parser


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def _size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d*)(?:[xX*\u00d7]([1-9]\d*))?", text)
    if not match or any(int(side) % 8 or int(side) > MAX_SIDE for side in match.groups(match[1])):
        raise argparse.ArgumentTypeError(f"must be like 512 or 512x768, in multiples of 8 up to {MAX_SIDE}")
    return int(match[1]), int(match[2] or match[1])


def seed(text: str) -> int:
    return int(text) % 2**64


def add_size(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--size", type=_size, help="WIDTHxHEIGHT, or a square's side (default: the model's)")


def add_syntax(parser: argparse.ArgumentParser) -> None:
    choices = "a1111", "a1111-no-norm", "comfy", "plain"
    parser.add_argument("--syntax", choices=choices, help="read weights such as (red:1.3) as that tool does")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def add_registry(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--registry", help="s3://bucket/prefix or a folder (default: TI_LOADER_REGISTRY, or a local folder)"
    )
    parser.add_argument("--namespace", help="work in this namespace of the registry (default: its root)")
    parser.add_argument("--anonymous", action="store_true", help="read a public bucket with no credentials")


def open_registry(arguments: argparse.Namespace, *, refresh_seconds: float | None = None) -> "Registry":
    """The registry that `--registry`, `--namespace` and `--anonymous` name.

    When the store is slow, a registry answers from its cache and finishes the read in the background. Only the server,
    which passes `refresh_seconds`, lives long enough for that. Every other command waits for the store.
    """
    from ti_loader.registry import Registry

    options: dict[str, Any] = {"patience_seconds": math.inf}
    if refresh_seconds is not None:
        options = {"refresh_seconds": refresh_seconds}
    if arguments.anonymous:
        from ti_loader.storage.s3 import anonymous_session

        options["boto3_session"] = anonymous_session()
    root = Registry(arguments.registry, **options)
    return root if arguments.namespace is None else root.namespace(arguments.namespace)


def resolved(source: str, arguments: argparse.Namespace) -> "str | Embedding":
    """A source as it was given, or the registry's embedding if it is a reference in angle brackets."""
    is_reference = re.fullmatch(r"<[^<>\s]+>", source)
    return open_registry(arguments).get(source[1:-1]) if is_reference else source


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help=MODEL)


def add_embeddings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--embedding", action="append", default=[], metavar="SOURCE", help=f"{SOURCE}; may be given many times"
    )
