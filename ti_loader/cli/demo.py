"""The `demo` command."""

import argparse
from pathlib import Path

from ti_loader.cli import _options
from ti_loader.cli.export import show_manifest
from ti_loader.errors import MissingExtraError

PROMPTS = ["a <hoop> on blue", "a <hoop> on white", "a <amber> cross on black", "a <amber> square on green"]


def register(commands: _options.Commands) -> None:
    parser = _options.command(commands, "demo", demo)
    parser.add_argument("--output", type=Path, default=Path("demo-output"), help="a folder (default: %(default)s)")


def demo(arguments: argparse.Namespace) -> None:
    """Load, draw and export with a built-in toy model. Needs no account or download."""
    from ti_loader import toy
    from ti_loader.cli._model_option import open_model

    print("This is a toy model, not Stable Diffusion: it learned coloured shapes, and has never seen orange.")
    pipe = open_model(str(toy.MODEL))
    rows = {"without the\nembeddings": toy.draw(pipe, PROMPTS)}
    pipe.load_textual_inversion_embeddings(toy.EMBEDDINGS)
    for trigger, embedding in pipe.textual_inversions.items():
        print(f"Loaded {trigger}: {embedding.shapes[0][0]} vector(s), trained on 8 orange pictures.")
    rows["with them"] = toy.draw(pipe, PROMPTS)
    try:
        from ti_loader.onnx import export
    except MissingExtraError as error:
        print(f"The ONNX export is left out. {error}")
    else:
        show_manifest(export(pipe, arguments.output / "encoder"))
        pipe.enable_onnx_text_encoder(arguments.output / "encoder")
        rows["with them,\nthrough ONNX"] = toy.draw(pipe, PROMPTS)
    arguments.output.mkdir(parents=True, exist_ok=True)
    toy.sheet(rows, PROMPTS).save(arguments.output / "demo.png")
    print(f"Wrote {arguments.output / 'demo.png'}")
