"""The `train` command."""

import argparse
import dataclasses
import logging
import re
from pathlib import Path
from typing import Any

from ti_loader.cli import _options, _output

_SETTINGS: dict[str, dict[str, Any]] = {
    "--vectors": {"type": int, "help": "how many vectors the embedding has (default: 1, or those of --init)"},
    "--steps": {"type": int, "help": "(default: 1000)"},
    "--init": {"help": f"what to start from: words such as 'toy', {_options.ONE_SOURCE} (default: the kind)"},
    "--kind": {"choices": ["object", "style"], "help": "the templates for pictures with no caption"},
    "--size": {"type": int, "help": "the pictures' side in pixels (default: the model's)"},
    "--batch-size": {"type": int, "help": "pictures in one pass of one process (default: 1)"},
    "--accumulate": {"type": int, "help": "passes in one step (default: 1)"},
    "--learning-rate": {"type": float, "help": "(default: 0.005)"},
    "--precision": {"choices": ["no", "fp16", "bf16"], "help": "mixed precision (default: Accelerate's)"},
    "--gradient-checkpointing": {"action": "store_true", "help": "use less memory and more time"},
    "--shuffle": {"action": "store_true", "help": "put the vectors in a new order for each picture"},
    "--progressive": {"action": "store_true", "help": "begin with one vector and add the others"},
    "--seed": {"type": int, "help": "(default: 0)"},
    "--checkpoint-every": {"type": int, "help": "steps between checkpoints and samples (default: 250)"},
    "--sample-prompt": {"help": "{} stands for the trigger (default: the first caption)"},
}


def register(commands: _options.Commands) -> None:
    parser = _options.command(commands, "train", train)
    parser.add_argument("data", metavar="DATA", help="a folder or S3 prefix of pictures, or WebDataset shards")
    _options.add_model(parser)
    parser.add_argument("--trigger", required=True, help="such as '<cat-toy>'")
    parser.add_argument("--output", required=True, type=Path, help="a .safetensors file")
    for name, options in _SETTINGS.items():
        parser.add_argument(name, default=argparse.SUPPRESS, **options)
    parser.add_argument("--publish", metavar="NAME", help="add the result to the registry under this name")
    _options.add_registry(parser)


def _pinned(init: str, began_from: str) -> str:
    """For a run that resumes, the version that its `--init` meant when it began.

    The name or alias may point to a newer version by now, for example because the run itself had `--publish`.
    """
    moving = re.fullmatch(r"<([^<>@]+)(@(?!\d+>)[^<>]+)?>", init)
    return began_from if moving and began_from.lower().startswith(f"<{moving[1].lower()}@") else init


def train(arguments: argparse.Namespace) -> None:
    """Learn an embedding from pictures. The same command again resumes the run."""
    from ti_loader import training
    from ti_loader.cli._model_option import open_model
    from ti_loader.registry.names import checked_name
    from ti_loader.training.folder import RunFolder
    from ti_loader.training.starts import read_start

    names = vars(arguments).keys() & {field.name for field in dataclasses.fields(training.Settings)}
    settings = training.Settings(**{name: getattr(arguments, name) for name in names})
    stored = RunFolder(arguments.output).open()  # What can be refused with no model is refused before one is loaded.
    if isinstance(settings.init, str):
        init = _pinned(settings.init, stored.facts.get("init", "") if stored else "")
        settings = dataclasses.replace(settings, init=read_start(_options.resolved(init, arguments)))
    name = None if arguments.publish is None else checked_name(arguments.publish)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("ti_loader").setLevel(logging.INFO)
    pipe = open_model(arguments.model, dtype=settings.dtype())
    pipe.set_progress_bar_config(disable=True)
    result = training.train(pipe, arguments.data, arguments.trigger, arguments.output, settings)
    if result.is_main:
        first, *_, last = result.validation.values()
        _output.say(f"Wrote {arguments.output}. Validation loss: {first:.4f} to {last:.4f}.")
        _output.say(f"Best: step {result.best_step}, with {result.validation[result.best_step]:.4f}, in {result.best}")
        _output.say(f"Compare the checkpoints in {result.folder / 'index.html'}")
        if name:
            _output.say(f"Published {name}@{_options.open_registry(arguments).publish(arguments.output, name)}")
