"""What the benchmarks work on."""

from benchmarks import SCRATCH
from tests.support import models
from tests.support.files import a1111, write

PROMPT = "a photo of <e0> on a wet street at night, neon signs, shallow depth of field, highly detailed"
LAYOUTS = {
    "safetensors": lambda i: {f"<e{i}>": models.vectors(8, 768, seed=i)},
    "pt": lambda i: a1111(models.vectors(8, 768, seed=i), f"<e{i}>"),
    "xl.safetensors": lambda i: {"clip_l": models.vectors(8, 768, seed=i), "clip_g": models.vectors(8, 1280, seed=i)},
}


def files(count, layout="safetensors"):
    """Paths of 8-vector embeddings, in a folder of their own."""
    folder = SCRATCH / f"{layout}-{count}"
    return [str(write(folder / f"e{i}.{layout}", LAYOUTS[layout](i))) for i in range(count)]


def shallow(family="sd"):
    """A pipeline with token tables of true size. Layers play no part in loading, so it has one."""
    sizes = {"size": models.CLIP_L | {"num_hidden_layers": 1}, "size_2": models.BIG_G | {"num_hidden_layers": 1}}
    return models.pipeline(family, full=True, **sizes)
