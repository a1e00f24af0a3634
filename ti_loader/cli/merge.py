"""The `merge` command."""

import argparse
from pathlib import Path

from ti_loader.cli import _options, _output


def register(commands: _options.Commands) -> None:
    parser = _options.command(commands, "merge", merge)
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help=_options.ONE_SOURCE)
    parser.add_argument("--output", required=True, type=Path, help="a .safetensors file")
    parser.add_argument("--trigger", help="(default: the output's name, in angle brackets)")
    parser.add_argument("--weights", nargs="+", type=float, metavar="WEIGHT", help="one for each source")
    parser.add_argument("--blend", action="store_true", help="add the vectors up (default: one after another)")
    parser.add_argument("--force", action="store_true", help="replace a file that exists")
    _options.add_registry(parser)
    _options.add_json(parser)


def merge(arguments: argparse.Namespace) -> None:
    """Join or blend embeddings with weights, or scale one."""
    from ti_loader import merging

    sources = [_options.resolved(source, arguments) for source in arguments.sources]
    trigger = f"<{arguments.output.stem}>" if arguments.trigger is None else arguments.trigger
    embedding = merging.merge(sources, trigger, weights=arguments.weights, blend=arguments.blend)
    path = embedding.save(arguments.output, force=arguments.force)
    row = {"trigger": embedding.trigger, "shapes": embedding.shapes, "file": str(path)}
    _output.show([row], list(row), as_json=arguments.json)
