"""Every other call and command, on a usual input and on one ten times the size."""

import itertools
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import diffusers
import torch
from diffusers.loaders.textual_inversion import load_textual_inversion_state_dicts
from PIL import Image

from benchmarks import SCRATCH
from benchmarks.inputs import PROMPT, files, shallow
from benchmarks.timing import header, median, once, race, row, show
from tests.support.files import a1111, a1111_image, kohya_lora, safe_bytes, torch_bytes, write
from tests.support.models import tokenizer, vectors
from tests.support.s3 import Bucket
from tests.support.servers import minio_server
from ti_loader import Registry, attach, read_embeddings
from ti_loader.onnx import OnnxPromptEncoder, export
from ti_loader.training import ImageTextDataset

NUMBERS = itertools.count()
LORA = {f"lora_{i}.weight": vectors(64, 768) for i in range(200)}
FORMATS = {
    "Token dict, safetensors": (".safetensors", lambda v: safe_bytes({"<a>": v})),
    "Token dict, torch": (".bin", lambda v: torch_bytes({"<a>": v})),
    "A1111 dict": (".pt", lambda v: torch_bytes(a1111(v, "a"))),
    "A1111 dict, legacy torch": (".pt", lambda v: torch_bytes(a1111(v, "a"), _use_new_zipfile_serialization=False)),
    "ParameterDict": (".pt", lambda v: torch_bytes({"string_to_param": torch.nn.ParameterDict({"*": v})})),
    "`clip_l` and `clip_g`": (".safetensors", lambda v: safe_bytes({"clip_l": v, "clip_g": vectors(len(v), 1280)})),
    "Inside a 40 MB LoRA": (".safetensors", lambda v: safe_bytes(LORA | {"bundle_emb.a.clip_l": v})),
    "Picture, text chunk": (".png", lambda v: a1111_image(v, "a", strips=False, height=512)),
    "Picture, pixel strips": (".png", lambda v: a1111_image(v, "a", chunk=False, height=512)),
    "Picture, pixel strips in WebP": (
        ".webp",
        lambda v: a1111_image(v, "a", chunk=False, height=512, format="WEBP", lossless=True),
    ),
    "`t5xxl`": (".safetensors", lambda v: safe_bytes({"t5xxl": vectors(len(v), 4096)})),
}


# The least that a script can do in place of `inspect` and `convert`. It reads one layout and checks nothing.
SCRIPT = """
import os, pathlib, sys
from safetensors.numpy import load_file, save_file
for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    tensors = load_file(path)
    print(path, {key: value.shape for key, value in tensors.items()})
    for output in sys.argv[2:]:
        os.makedirs(output, exist_ok=True)
        save_file(tensors, os.path.join(output, path.name))
"""


def table(title, columns):
    header(title, *columns)
    for name in next(iter(columns.values())):
        row(name, *(show(times[name]) if times.get(name) else "" for times in columns.values()))


def new_path():
    return SCRATCH / f"new-{next(NUMBERS)}"


def formats(rows):
    ours, peer = {}, {}
    for name, (suffix, make) in FORMATS.items():
        path = str(write(new_path().with_suffix(suffix), make(vectors(rows, 768))))
        ours[name] = median(partial(read_embeddings, path), repeat=21)
        if name.startswith(("Token", "A1111")) and "legacy" not in name:  # diffusers cannot read that on PyTorch 2.16.
            peer[name] = median(partial(load_textual_inversion_state_dicts, [path]), repeat=21)
    ours["Token dict, safetensors, as bytes"] = median(
        partial(read_embeddings, safe_bytes({"<a>": vectors(rows, 768)})), repeat=21
    )
    return {f"{rows} vectors": ours, f"diffusers, {rows}": peer}


def previews():
    """What a plain picture of 1024 by 1024 adds to reading a folder, beside decoding it."""
    picture = Image.merge("RGB", [Image.effect_noise((256, 256), 32).resize((1024, 1024)) for _ in range(3)])
    kinds = {
        "PNG": ("png", {}),
        "WebP": ("webp", {}),
        "Lossless WebP": ("webp", {"lossless": True}),
        "AVIF": ("avif", {}),
    }
    ours, decoded = {}, {}
    for name, (suffix, options) in kinds.items():
        folder = write(new_path() / "a.safetensors", {"<a>": vectors(8, 768)}).parent
        picture.save(path := folder / f"a.{suffix}", **options)
        ours[name], decoded[name] = median(partial(read_embeddings, folder)), median(lambda: Image.open(path).load())
    return {"With one embedding": ours, "Pillow decodes it": decoded}


def loras(count):
    """Loading and unloading a LoRA that holds `count` embeddings, beside diffusers with the LoRA alone."""
    pipe, plain = attach(shallow()), shallow()
    weights = kohya_lora(plain, ["unet", "text_encoder"])
    parts = {f"bundle_emb.<e{i}>.clip_l": vectors(8, 768, seed=i) for i in range(count)}
    both, alone = (str(write(new_path().with_suffix(".safetensors"), state)) for state in (weights | parts, weights))
    cases = {"With the embeddings": (pipe, both), "Without them": (pipe, alone), "diffusers, without": (plain, alone)}
    return race({name: partial(cycle, *case) for name, case in cases.items()})


def cycle(pipe, lora):
    pipe.load_lora_weights(lora)
    pipe.unload_lora_weights()


@torch.no_grad()
def methods(count):
    pipe, paths, rows, saved, exported = shallow(), files(count), vectors(8, 768), new_path(), new_path()
    prompt = ", ".join([PROMPT] * (count // 100))
    times = {"`attach`": once(lambda: attach(pipe))}
    times["`load_textual_inversion_embeddings`, a folder"] = once(
        lambda: pipe.load_textual_inversion_embeddings(Path(paths[0]).parent)
    )
    for name, work in {
        "`add_textual_inversion_embedding`": lambda: pipe.add_textual_inversion_embedding("<new>", rows),
        "`textual_inversions[trigger]`": lambda: pipe.textual_inversions["<e1>"],
        "`dict(textual_inversions)`": lambda: dict(pipe.textual_inversions),
        "`explain_prompt`": lambda: pipe.explain_prompt(prompt),
        "`tokenizer.decode`": partial(pipe.tokenizer.decode, pipe.tokenizer.encode(prompt)),
        "`encode_prompt`, one layer": lambda: pipe.encode_prompt(prompt, "cpu", 1, False),
    }.items():
        times[name] = median(work)
    for name, work in {
        "`save_pretrained`, one layer": lambda: pipe.save_pretrained(saved),
        "`from_pretrained` and `attach`": lambda: attach(diffusers.DiffusionPipeline.from_pretrained(saved)),
        "`export`, one layer": lambda: export(pipe, exported),
        "`enable_onnx_text_encoder(folder)`": lambda: pipe.enable_onnx_text_encoder(exported),
        "`OnnxPromptEncoder(folder)`": lambda: OnnxPromptEncoder(exported),
    }.items():
        times[name] = once(work)
    times["`encode_prompt` on ONNX, cached"] = median(lambda: pipe.encode_prompt(prompt, "cpu", 1, False))
    times["`unload_textual_inversion_embeddings()`"] = once(pipe.unload_textual_inversion_embeddings)
    return times


def pictures(count):
    folder = new_path()
    folder.mkdir()
    for number in range(count):
        Image.effect_noise((128, 96), 64).resize((1024, 768)).convert("RGB").save(folder / f"{number}.jpg")
    return folder


def sources(count, endpoint):
    bucket, folder, photos, tok = Bucket(endpoint, None), Path(files(count)[0]).parent, pictures(count), tokenizer()
    for path in folder.iterdir():
        bucket.put(path.name, path.read_bytes())
    return {
        "`read_embeddings`, a folder": median(lambda: read_embeddings(folder), repeat=3),
        "`read_embeddings`, a prefix on MinIO": median(lambda: read_embeddings(bucket.uri), repeat=3),
        "`Registry.publish` to a folder": once(lambda: Registry(new_path()).publish(folder)),
        "`ImageTextDataset`, 1024 by 768 JPEG": once(lambda: ImageTextDataset(photos, tok, "<x>")),
    }


def python(*words):
    return once(lambda: subprocess.run([sys.executable, *words], check=True, capture_output=True, cwd=SCRATCH))


def command(line, **values):
    return python("-m", "ti_loader", *(word.format(**values) for word in line.split()))


def commands(count):
    os.environ["TI_LOADER_REGISTRY"] = str(new_path())
    values = {"folder": Path(files(count)[0]).parent, "photos": pictures(count), "steps": count}
    lines = ["--help", "inspect {folder}", "convert {folder} {new}", "publish {folder}", "list", "list --long"]
    lines += ["history e1", "alias e1 prod 1", "pull e1 {new}", "delete e1", "verify"]
    lines += ["train {photos} --model toy --trigger <x> --steps {steps} --output {new}.safetensors"]
    if count == 100:
        lines += ["demo", "generate --model toy circle", "export {new} --model toy"]
    times = {"`" + line.split(" {")[0] + "`": command(line, new=new_path(), **values) for line in lines}
    return times | {
        "A script on safetensors that lists shapes": python("-c", SCRIPT, values["folder"]),
        "A script on safetensors that rewrites files": python("-c", SCRIPT, values["folder"], new_path()),
        "Importing torch": python("-c", "import torch"),
        "Importing torch and diffusers' pipeline": python("-c", "from diffusers import StableDiffusionPipeline"),
    }


def main():
    table("`read_embeddings`", formats(8) | formats(80))
    table("A folder with a preview of 1024 by 1024", previews())
    table("`load_lora_weights` and unloading; embeddings in the LoRA", {f"{n}": loras(n) for n in (1, 10)})
    methods(100)  # First calls import modules.
    table("Embeddings loaded; a prompt of 1 and of 10 sentences", {f"{n:,}": methods(n) for n in (100, 1000)})
    with minio_server() as endpoint:
        os.environ["AWS_ENDPOINT_URL"] = endpoint
        table("Files", {f"{n:,}": sources(n, endpoint) for n in (100, 1000)})
    table("Command, start-up included; files, names or steps", {f"{n:,}": commands(n) for n in (100, 1000)})


if __name__ == "__main__":
    main()
