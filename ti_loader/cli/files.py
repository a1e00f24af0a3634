"""The `inspect` and `convert` commands."""

import argparse
import os
import posixpath
import re
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING

from ti_loader.cli import _options, _output
from ti_loader.errors import BadValueError, TILoaderError
from ti_loader.storage.folder import MAX_NAME

if TYPE_CHECKING:
    from ti_loader.embedding import Embedding
    from ti_loader.prompts.recipes import Socket
    from ti_loader.sources import SourceItem


def register(commands: _options.Commands) -> None:
    parser = _options.command(commands, "inspect", inspect)
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help=_options.SOURCE)
    parser.add_argument("--model", help=f"also find the nearest words of this model: {_options.MODEL}")
    parser.add_argument(
        "--fits", metavar="MODEL", help=f"show only what fits a family such as sd1.5, sdxl or flux, or {_options.MODEL}"
    )
    parser.add_argument(
        "--duplicates", action="store_true", help="show only groups of copies: exact, at another precision, and near"
    )
    _options.add_json(parser)
    parser = _options.command(commands, "convert", convert)
    parser.add_argument("source", metavar="SOURCE", help=_options.SOURCE)
    parser.add_argument("output", metavar="OUTPUT", type=Path, help="a .safetensors file, or a folder")
    parser.add_argument("--trigger", help="a new trigger")
    parser.add_argument(
        "--for", dest="tool", choices=["invokeai"], help="write what InvokeAI reads too; diffusers then needs token="
    )
    parser.add_argument("--force", action="store_true", help="replace files that exist")


def inspect(arguments: argparse.Namespace) -> int:
    """Show what embedding files hold."""
    from ti_loader.gallery.fitting import misfit

    sockets = _sockets_of(arguments.fits) if arguments.fits else None
    embeddings, problems = _read_all(arguments.sources, each_file_once=arguments.duplicates)
    if sockets is not None:
        count, embeddings = len(embeddings), [e for e in embeddings if not misfit(e, sockets)]
        _output.complain(f"{len(embeddings)} of {count} embedding(s) fit {arguments.fits}.")
    rows = [_facts(embedding) for embedding in embeddings]
    columns = ["source", "layout", "trigger", "encoders", "shapes", "fits", "digest"]
    if arguments.model:
        _add_nearest(rows, embeddings, arguments.model)
    if arguments.duplicates:
        rows = _duplicates_among(rows, embeddings)
        columns = ["group", "duplicate", "source", "trigger", "shapes", "precision", "digest"]
    if arguments.json:
        _output.show(rows + [{"source": s, "error": problem} for s, problem in problems.items()], (), as_json=True)
    elif rows:
        _output.show(rows, columns + ["nearest"] * bool(arguments.model))
    for problem in problems.values():
        _output.complain(problem)
    return 1 if problems else 0


def _read_all(sources: list[str], *, each_file_once: bool) -> tuple[list["Embedding"], dict[str, str]]:
    """Every embedding of the sources, clashing triggers included, and the reason for each file that failed."""
    from ti_loader.sources import read_sources
    from ti_loader.sources.paths import identity_of

    items: list[SourceItem] = []
    problems = {}
    for source in sources:
        try:
            items += read_sources(source).items
        except TILoaderError as error:
            problems[source] = str(error)
    if each_file_once:
        items = list({identity_of(item.source): item for item in items}.values())
    problems |= {item.source: item.problem for item in items if item.problem}
    return [embedding for item in items for embedding in item.embeddings], problems


def _facts(embedding: "Embedding") -> dict[str, object]:
    from ti_loader.gallery.fitting import families_of, precision_of

    names = "source", "layout", "trigger", "alias", "aliases", "row_triggers", "encoders", "shapes", "digest"
    found = {"fits": families_of(embedding), "precision": precision_of(embedding), "metadata": embedding.metadata}
    return {name: getattr(embedding, name) for name in names} | found


def _sockets_of(model: str) -> list["Socket"]:
    """The parts and widths that `--fits` asks for: a family's, however its name is spelt, or else a model's."""
    from ti_loader.gallery.fitting import FAMILIES

    def spelling(name: str) -> str:
        return re.sub(r"(?<=\d)[\dx]$|(?<=flux)1$", "", re.sub(r"[ ._-]", "", name.lower()))

    families = {spelling(name): sockets for name, sockets in FAMILIES.items()}
    if spelling(model) in families and not os.path.exists(model):
        return families[spelling(model)]
    if model != "toy" and "/" not in model and not os.path.exists(model):
        raise BadValueError(f"{model!r} is no model and no family. The families are {', '.join(FAMILIES)}.")
    return _sockets_at(model)


def _sockets_at(model: str) -> list["Socket"]:
    """The parts and widths that a model takes. T5's weights take gigabytes, so only its configuration is read."""
    from transformers import AutoConfig

    from ti_loader.cli._model_option import open_model
    from ti_loader.gallery.fitting import FAMILIES
    from ti_loader.pipeline.slots import find_slots
    from ti_loader.prompts.recipes import Socket

    pipe = open_model(model, clip_only=True)
    sockets = [slot.socket for slot in find_slots(pipe)]
    parameters = signature(type(pipe).__init__).parameters
    t5 = next((name for name, part in parameters.items() if "T5EncoderModel" in str(part.annotation)), None)
    if t5 is None:
        return sockets
    if os.path.isfile(pipe.name_or_path):  # A checkpoint holds no configuration, and its family has the usual T5.
        width = FAMILIES["Flux"][-1].width
    elif pipe.load_config(pipe.name_or_path)[t5][1] is None:  # SD3 can be saved without it.
        return sockets
    else:
        width = AutoConfig.from_pretrained(pipe.name_or_path, subfolder=t5).d_model
    return [*(socket._replace(optional=True) for socket in sockets), Socket("t5", width, True)]


def _add_nearest(rows: list[dict[str, object]], embeddings: list["Embedding"], model: str) -> None:
    from ti_loader.cli._model_option import open_model
    from ti_loader.gallery.fitting import nearest_words
    from ti_loader.pipeline.slots import require_slots

    found = nearest_words(embeddings, require_slots(open_model(model, clip_only=True)))
    for row, nearest in zip(rows, found, strict=True):
        row["nearest"] = nearest and [" ".join(words) for words in nearest]


def _duplicates_among(rows: list[dict[str, object]], embeddings: list["Embedding"]) -> list[dict[str, object]]:
    from ti_loader.gallery.duplicates import find_duplicates

    if not (groups := find_duplicates(embeddings)):
        _output.complain(f"There are no duplicates among {len(embeddings)} embedding(s).")
    return [
        {"group": number, "duplicate": group.kind} | rows[index]
        for number, group in enumerate(groups, 1)
        for index in group.members
    ]


def convert(arguments: argparse.Namespace) -> int:
    """Write embeddings as safetensors that A1111, ComfyUI and diffusers read, or InvokeAI."""
    from ti_loader import formats

    source, output = arguments.source, arguments.output
    is_file = output.suffix.lower() == ".safetensors"
    if not is_file and formats.is_candidate(output.name) and output.suffix:
        raise BadValueError(f"The output is safetensors. Name it {output.stem}.safetensors, or give a folder.")
    found, skipped = _by_subfolder(source, arguments.trigger, output)
    _report_skipped(skipped, "file")
    if is_file and len(found) != 1:
        raise BadValueError(f"{source} holds {len(found)} embeddings, and a file takes one. Give a folder.")
    files, rows, unwritten = {}, [], []
    owners: dict[str, Embedding] = {}
    for folder, embedding in found:
        path = output if is_file else output / folder / f"{_stem(embedding.trigger)}.safetensors"
        try:
            _check_name(path, embedding, owners.get(str(path).lower()))
            files[path] = formats.write(embedding, invokeai=arguments.tool == "invokeai")
        except BadValueError as error:
            if len(found) == 1:
                raise
            unwritten.append(str(error))
        else:
            owners[str(path).lower()] = embedding
            rows.append({"trigger": embedding.trigger, "shapes": embedding.shapes, "file": path})
    _report_skipped(unwritten, "embedding")
    _output.write_new(files, force=arguments.force)
    _output.show(rows, ["trigger", "shapes", "file"])
    return 1 if skipped or unwritten else 0


def _report_skipped(reasons: list[str], noun: str) -> None:
    if reasons:
        _output.complain("\n  ".join([f"Skipped {len(reasons)} {noun}(s):", *reasons]))


def _check_name(path: Path, embedding: "Embedding", owner: "Embedding | None") -> None:
    advice = "Convert it alone, to a file of another name."
    if owner:
        raise BadValueError(f"{embedding.label} makes the same file name as {owner.source}. {advice}")
    if len(os.fsencode(path.name)) > MAX_NAME:
        raise BadValueError(f"{embedding.label} would get a file name that is too long. {advice}")


def _by_subfolder(source: str, trigger: str | None, output: Path) -> tuple[list[tuple[str, "Embedding"]], list[str]]:
    """Each embedding with its subfolder, and why files were skipped. Triggers need to differ only in one subfolder."""
    from ti_loader.sources import SourceContents, read_sources
    from ti_loader.sources.paths import path_below

    own_output, root = output.expanduser().resolve(), Path(source).expanduser().resolve()
    folders: dict[str, SourceContents] = {}
    for item in read_sources(source if trigger is None else {trigger: source}).items:
        # An output folder inside the source holds what an earlier run wrote.
        if root not in own_output.parents or own_output not in Path(item.source).resolve().parents:
            folders.setdefault(posixpath.dirname(path_below(source, item)), SourceContents()).items.append(item)
    found, skipped = [], list[str]()
    for folder, reading in folders.items():
        embeddings, left_out = reading.select(lambda *_: None)
        # A key in a bucket may hold what Windows reads as a separator or a drive, which would lead out of the output.
        found += [(re.sub(r"[\\:]", "_", folder.lstrip("/")), embedding) for embedding in embeddings]
        skipped += left_out.values()
    return found, skipped


def _stem(trigger: str) -> str:
    """A file name for this trigger, since A1111 and ComfyUI take the trigger from the file's name."""
    return "".join("_" if c in '<>:"/\\|?*' or not c.isprintable() else c for c in trigger.strip("<>.")) or "_"
