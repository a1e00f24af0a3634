"""The `ti-loader` command. Each command imports heavy packages only when it runs, so that `--help` is quick."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence

import ti_loader
from ti_loader.cli import _output, demo, export, files, gallery, generate, merge, registry, train
from ti_loader.errors import TILoaderError


class _ShowVersion(argparse.Action):
    """Argparse's own action needs the version beforehand, and finding it would slow every command."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(parser.prog, ti_loader.__version__)
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. A refusal is one message on standard error and exit code 1."""
    parser = argparse.ArgumentParser(
        prog="ti-loader", description="Manage textual-inversion embeddings.", suggest_on_error=True
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (demo, generate, gallery, files, merge, registry, export, train):
        module.register(commands)
    arguments = parser.parse_args(argv)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # It warns of image processors that are not used.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A trigger may be in any script.
    with warnings.catch_warnings():
        warnings.showwarning = _output.complain  # type: ignore[assignment]
        try:
            return arguments.run(arguments) or 0
        except (TILoaderError, OSError) as error:
            _output.complain(error)
            return 1
        except KeyboardInterrupt:
            return 130
