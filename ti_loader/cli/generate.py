"""The `generate` command."""

import argparse
import inspect
import io
import itertools
import json
import os
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ti_loader.cli import _options, _output
from ti_loader.errors import BadValueError, NotFoundError, TILoaderError, needs_extra
from ti_loader.storage.folder import exists, local_path, write_file

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

RECORD_KEY = "ti_loader"
_SOFTWARE = 0x0131  # The EXIF tag that marks a picture of ours where no PNG text can.


def register(commands: _options.Commands) -> None:
    parser = _options.command(commands, "generate", generate)
    parser.add_argument("prompt", metavar="PROMPT")
    _options.add_model(parser)
    _options.add_embeddings(parser)
    parser.add_argument(
        "--lora",
        action="append",
        default=[],
        type=_lora,
        metavar="LORA[:WEIGHT]",
        help="a LoRA's file, folder or Hub id, such as ink.safetensors:0.8; may be given many times",
    )
    _options.add_size(parser)
    parser.add_argument("--negative-prompt")
    _options.add_syntax(parser)
    parser.add_argument("--steps", type=_options.count, default=25, help="denoising steps (default: %(default)s)")
    parser.add_argument("--guidance", type=float, help="guidance scale (default: the pipeline's)")
    parser.add_argument("--seed", type=_options.seed, default=0, help="(default: %(default)s)")
    parser.add_argument("--output", type=Path, help="the picture's file (default: the first free image-N.png)")
    parser.add_argument("--force", action="store_true", help="replace a file that `generate` did not write")
    _options.add_registry(parser)


def _lora(text: str) -> tuple[str, float]:
    match = re.fullmatch(r"(.+):(-?\d*\.?\d+)", text)
    return (match[1], float(match[2])) if match else (text, 1.0)


def generate(arguments: argparse.Namespace) -> None:
    """Draw a picture with a model and embeddings."""
    import torch

    from ti_loader.cli._model_option import open_model
    from ti_loader.gallery.drawing import TRUE_CFG_SCALE, check_options

    output = _checked_output(arguments.output, force=arguments.force)
    check_options({"guidance_scale": arguments.guidance or 0, "num_inference_steps": arguments.steps})
    on_gpu = torch.cuda.is_available()
    pipe = open_model(arguments.model, dtype=torch.float16 if on_gpu else torch.float32)
    if arguments.embedding:
        pipe.load_textual_inversion_embeddings(arguments.embedding)
    if arguments.lora:
        _load_loras(pipe, arguments.lora)
    if pipe.textual_inversions:
        _output.say(f"Loaded: {', '.join(pipe.textual_inversions)}")
    pipe.use_textual_inversion_registry(_options.open_registry(arguments))
    pipe.use_prompt_syntax(arguments.syntax)
    record = _pinned_record(pipe, arguments)
    given = {"negative_prompt": record["negative_prompt"], "guidance_scale": arguments.guidance}
    given |= dict(zip(("width", "height"), arguments.size or (), strict=False))
    options = {name: value for name, value in given.items() if value is not None}
    options |= {"num_inference_steps": arguments.steps, "generator": torch.Generator().manual_seed(arguments.seed)}
    if record["negative_prompt"] and "true_cfg_scale" in inspect.signature(pipe.__call__).parameters:
        options["true_cfg_scale"] = TRUE_CFG_SCALE  # Without this, Flux ignores its negative prompt.
    _write(_drawn(pipe.to("cuda" if on_gpu else "cpu"), record["prompt"], options), record, output)
    _output.say(f"Wrote {output}")


def _checked_output(given: Path | None, *, force: bool) -> Path:
    """Where the picture goes. A file that exists is replaced only if `generate` wrote it, or with `--force`."""
    from PIL import Image

    numbered = (Path(f"image-{number}.png") for number in itertools.count(1))
    output = local_path(given or next(path for path in numbered if not path.exists()))
    if Image.registered_extensions().get(output.suffix.lower()) not in Image.SAVE:
        raise BadValueError(f"{output} does not name a picture format. End it with .png or .jpg.")
    if force or not exists(output):
        return output
    with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(output) as earlier:
        if RECORD_KEY in earlier.info or earlier.getexif().get(_SOFTWARE) == RECORD_KEY:
            return output
    raise BadValueError(f"{output} exists, and `generate` has not marked it. Choose another output, or pass --force.")


def _write(picture: "Picture", record: Mapping[str, object], output: Path) -> None:
    from PIL import Image, PngImagePlugin

    kind, buffer = Image.registered_extensions()[output.suffix.lower()], io.BytesIO()
    (text := PngImagePlugin.PngInfo()).add_text(RECORD_KEY, json.dumps(record))
    (exif := Image.Exif())[_SOFTWARE] = RECORD_KEY
    picture.save(buffer, kind, **({"pnginfo": text} if kind == "PNG" else {"exif": exif}))
    write_file(output, buffer.getvalue(), durable=False)


def _drawn(pipe: Any, prompt: str, options: Mapping[str, object]) -> "Picture":
    try:
        picture: Picture = pipe(prompt=prompt, **options).images[0]
    except TILoaderError:
        raise
    except ValueError as error:  # This is how diffusers refuses a size, a number of steps or a missing input.
        if "`height`" not in str(error):
            raise BadValueError(f"This model cannot draw from a prompt with these settings. ({error})") from error
        raise BadValueError(f"This model cannot draw at that size. Choose another --size. ({error})") from error
    return picture


def _load_loras(pipe: Any, loras: list[tuple[str, float]]) -> None:
    """Load each LoRA, with the embeddings that it carries, at its weight."""
    with needs_extra("lora"):
        import peft  # noqa: F401
    from safetensors import SafetensorError

    from ti_loader.formats.refusals import summary_of

    warnings.filterwarnings("ignore", "Already found a `peft_config`")  # Several adapters are what was asked for.
    names = [f"lora_{number}" for number in range(len(loras))]
    for name, (source, _) in zip(names, loras, strict=True):
        path = os.path.expanduser(source)
        if path.endswith(".safetensors") and not os.path.exists(path):  # Diffusers would look for it on the Hub.
            raise NotFoundError(f"The LoRA {source} does not exist. Check the path.")
        try:
            folder, file = os.path.split(os.path.abspath(path)) if os.path.isfile(path) else (path, None)
            pipe.load_lora_weights(folder, name, weight_name=file)
            if not any(name in own for own in pipe.get_list_adapters().values()):
                raise ValueError("None of its weights is for this model.")
        except TILoaderError:
            raise
        except (OSError, ValueError, LookupError, RuntimeError, SafetensorError) as error:
            cause = summary_of(error)
            raise BadValueError(f"Cannot load {source}. Give a LoRA that was made for this model. ({cause})") from error
    pipe.set_adapters(names, [weight for _, weight in loras])


def _pinned_record(pipe: Any, arguments: argparse.Namespace) -> dict[str, Any]:
    """Explain the prompts, and return what is needed to draw the picture again. Their references are pinned."""
    names = "prompt", "negative_prompt", "syntax", "seed", "steps", "guidance", "size", "lora"
    record: dict[str, Any] = {name: getattr(arguments, name) for name in names} | {"embeddings": {}}
    for name in (name for name in names[:2] if record[name]):
        _output.say(explanation := pipe.explain_prompt(record[name]))
        record[name] = explanation.pinned
        record["embeddings"] |= {use.trigger: use.embedding.digest for use in explanation.fired if use.embedding}
    return record
