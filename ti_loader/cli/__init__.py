"""The `ti-loader` command.

Each module here adds its commands with `register(commands)` and sets `run`, a function from the parsed
arguments to an exit code or None. It imports heavy packages inside `run`, so that `--help` is quick.
"""

import argparse
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import TypeAlias

from ti_loader.errors import TILoaderError

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. A refusal is one message on standard error and exit code 1."""
    parser = argparse.ArgumentParser(prog="ti-loader", description="Manage textual-inversion embeddings.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            import_module(f"{__name__}.{module.name}").register(commands)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments) or 0
    except (TILoaderError, OSError) as error:
        print(f"ti-loader: {error}", file=sys.stderr)
        return 1
