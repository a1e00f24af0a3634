"""The `gallery` command."""

import argparse
from collections import Counter
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

from ti_loader.cli import _options, _output
from ti_loader.cli._advice import for_commands
from ti_loader.errors import BadValueError

if TYPE_CHECKING:
    from ti_loader.gallery import Problem
    from ti_loader.gallery.collection import Gallery
    from ti_loader.gallery.drawing import Painter
    from ti_loader.gallery.exhibits import Exhibit
    from ti_loader.registry import Registry

_DRAWING_OPTIONS = ("prompt", "negative", "seed", "steps", "guidance", "size", "syntax")
_STEPS = 25


def register(commands: _options.Commands) -> None:
    parser = _options.command(commands, "gallery", gallery)
    parser.add_argument("sources", nargs="*", metavar="SOURCE", help=f"{_options.SOURCE} (default: the registry)")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="the folder for index.html")
    parser.add_argument("--model", help=f"{_options.MODEL} (default: show the preview that lies beside each file)")
    parser.add_argument(
        "--prompt",
        action="append",
        help="{} stands for the trigger, which otherwise goes at the end; may be given many times "
        "(default: 'a photo of {}' and 'a portrait of a person, {}')",
    )
    parser.add_argument(
        "--negative",
        action="append",
        nargs="?",
        const="*",
        metavar="PATTERN",
        help="put embeddings into the negative prompt: all, or those whose trigger or path matches, such as 'bad*'; "
        "may be given many times",
    )
    parser.add_argument("--seed", type=_options.seed, action="append", help="may be given many times (default: 0)")
    parser.add_argument("--steps", type=_options.count, help=f"denoising steps (default: {_STEPS})")
    parser.add_argument("--guidance", type=float, help="guidance scale (default: the pipeline's)")
    _options.add_size(parser)
    _options.add_syntax(parser)
    parser.add_argument("--title", help="the page's heading (default: the source's name)")
    parser.add_argument("--prune", action="store_true", help="remove pictures of earlier runs that are not shown now")
    parser.add_argument("--force", action="store_true", help="replace an index.html that is not a gallery")
    _options.add_registry(parser)


def gallery(arguments: argparse.Namespace) -> None:
    """Write a page that shows what each embedding looks like."""
    from ti_loader.gallery.collection import Gallery
    from ti_loader.gallery.exhibits import name_of
    from ti_loader.gallery.page import page_in

    if not arguments.model and (given := [name for name in _DRAWING_OPTIONS if getattr(arguments, name) is not None]):
        raise BadValueError(f"--{given[0]} is for drawing, and there is no model to draw with. Give --model too.")
    page = page_in(arguments.output, force=arguments.force)
    has_registry = arguments.registry or arguments.namespace or not arguments.sources
    registry = _options.open_registry(arguments) if has_registry else None
    exhibits, problems = _collect(arguments.sources, registry, page.parent)
    negatives = _negatives(exhibits, arguments.negative or [])
    result = Gallery(page.parent, exhibits, problems)
    title = arguments.title or (name_of(arguments.sources[0]) if len(arguments.sources) == 1 else "Embeddings")
    summary, painter = _counted(len(exhibits), "embedding"), None
    if arguments.model:
        painter = _painter(arguments)
        result.plan(painter, name_of(arguments.model), negatives)
        summary += f" · model: {name_of(arguments.model)} · each pair of pictures has the same prompt and seed"
    result.copy_previews()
    result.write(title, summary, force=arguments.force)
    if registry:
        result.forget_purged(registry.location)
    if painter:
        _draw(result, painter, page)
        result.write(title, summary)
    if arguments.prune:
        result.prune()
    found = [_counted(len(exhibits), "embedding"), f"{_counted(len(result.duplicates), 'group')} of duplicates"]
    kinds = Counter(problem.kind for problem in result.problems)
    found += [f"{_counted(count, 'file')} {kind}" for kind, count in kinds.most_common()]
    _output.say(f"Wrote {page}: {', '.join(found)}.")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _collect(sources: list[str], registry: "Registry | None", folder: Path) -> tuple[list["Exhibit"], list["Problem"]]:
    from ti_loader.gallery.exhibits import from_registry, from_sources
    from ti_loader.gallery.pictures import shelves_of

    exhibits, problems = from_sources(sources)
    if registry:
        versions, damaged = from_registry(registry)
        # A registry that this gallery has shown was emptied, and its cards must go. Any other is likely a typo.
        if not versions and not damaged and not (folder / shelves_of(registry.location)).exists():
            raise BadValueError(f"The registry at {registry.location} is empty. Give a SOURCE, or another --registry.")
        exhibits, problems = exhibits + versions, problems + damaged
    return exhibits, [replace(problem, reason=for_commands(problem.reason)) for problem in problems]


def _negatives(exhibits: list["Exhibit"], patterns: list[str]) -> set[int]:
    """The places of the exhibits that go into the negative prompt. A pattern may name a folder."""
    places = set()
    for pattern in patterns:
        wanted = pattern.lower().rstrip("/")
        found = {
            index
            for index, exhibit in enumerate(exhibits)
            for name in (exhibit.trigger, exhibit.title, exhibit.embedding.trigger.strip("<>"), exhibit.name)
            if name.lower() == wanted or any(fnmatchcase(name.lower(), wanted + end) for end in ("", "/*"))
        }
        if not found:
            raise BadValueError(f"--negative {pattern!r} matches no trigger and no path. Try a pattern like '*neg*'.")
        places |= found
    return places


def _painter(arguments: argparse.Namespace) -> "Painter":
    import torch

    from ti_loader.cli._model_option import open_model
    from ti_loader.gallery.drawing import DrawingSettings, Painter

    width, height = arguments.size or (None, None)
    given = {"guidance_scale": arguments.guidance, "width": width, "height": height}
    options = {name: value for name, value in given.items() if value is not None}
    options["num_inference_steps"] = arguments.steps or _STEPS
    on_gpu = torch.cuda.is_available()
    pipe = open_model(arguments.model, dtype=torch.float16 if on_gpu else torch.float32)
    brief = DrawingSettings(arguments.prompt or (), arguments.seed or (0,), arguments.syntax, options)
    return Painter(pipe.to("cuda" if on_gpu else "cpu"), brief)


def _draw(result: "Gallery", painter: "Painter", page: Path) -> None:
    _output.say(f"{page} can be opened now. Reload it to see more pictures.")
    try:
        print(f"Drew {_counted(result.draw(painter), 'new picture')}.")
    except KeyboardInterrupt:
        _output.complain("Stopped. The page shows what is drawn, and the same command goes on from here.")
        raise
