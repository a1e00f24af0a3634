"""The examples in the docstrings of the public names run as written, on the toy model."""

import doctest
import importlib.metadata
import inspect
import re
import shutil
from contextlib import ExitStack
from pathlib import Path

import diffusers
import pytest
import torch

import ti_loader
from tests.support.files import a1111, torch_bytes, write
from tests.support.models import vectors
from tests.support.servers import encoder_server
from ti_loader import Registry, gallery, onnx, serving, toy, training
from ti_loader.toy.shapes import write_orange_pictures

MODULES = ti_loader, onnx, serving, training, toy, gallery
NAMES = {name: getattr(module, name) for module in MODULES for name in module.__all__}
NAMES["write_orange_pictures"] = write_orange_pictures
SERVER = "http://127.0.0.1:8000"


def docstrings():
    """Those of the public names and their methods, if they have an example."""
    for name, value in NAMES.items():
        classes = [own for own in getattr(value, "__mro__", ()) if own.__module__.startswith("ti_loader")]
        methods = [method for own in classes for method in vars(own).values() if callable(method)]
        for own in (value, *methods):
            if ">>>" in (own.__doc__ or ""):
                yield getattr(own, "__qualname__", name), own.__doc__


@pytest.mark.parametrize(("name", "text"), dict(docstrings()).items(), ids=dict(docstrings()))
def test_the_example_runs(name, text, s3, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "EasyNegative.safetensors", {"emb_params": vectors(8)})
    for seed, stem in enumerate(("cat-toy", "ink", "neon")):
        write(tmp_path / f"{stem}.pt", a1111(vectors(2, seed=seed)))
    s3.put("cat-toy.pt", torch_bytes(a1111(vectors(2))))
    shutil.copytree(toy.EMBEDDINGS, tmp_path / "downloads")
    (registry := Registry(tmp_path / "registry")).publish(vectors(1), "cat-toy")
    registry.set_alias("cat-toy", "prod", registry.publish("cat-toy.pt"))
    write_orange_pictures(tmp_path / "pictures", "<cat-toy>")
    pipe = ti_loader.attach(toy.pipeline())
    if '"encoder"' in text or SERVER in text:
        onnx.export(pipe, "encoder")
    names = NAMES | {"pipe": pipe, "registry": registry, "model": toy.MODEL, "torch": torch, "toy": toy, "Path": Path}
    names |= {own: getattr(diffusers, own) for own in ("AutoPipelineForText2Image", "StableDiffusionPipeline")}
    with ExitStack() as servers:
        if SERVER in text:
            text = text.replace(SERVER, servers.enter_context(encoder_server("encoder", "--registry", "registry"))[0])
        text = text.replace('Attention"]\n    12', 'Attention"]\n    2')  # The toy has two layers.
        text = text.replace("s3://bucket", s3.uri).replace(").images", ", num_inference_steps=1).images")
        result = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(text, names, name, None, 0))
    assert result.attempted and not result.failed


def public_functions():
    """Each public function, and each public method of a public class, by name."""
    for name, value in NAMES.items():
        if inspect.isfunction(value):
            yield name, value
        for own in getattr(value, "__mro__", ()):
            for method in map(inspect.unwrap, vars(own).values()) if own.__module__.startswith("ti_loader") else ():
                if inspect.isfunction(method) and (method.__name__ == "__call__" or method.__name__[0] != "_"):
                    yield method.__qualname__, method


def gaps_in_docstring(function):
    text, signature = function.__doc__ or "", inspect.signature(function)
    wanted = [f"{name}:" for name in signature.parameters if name not in ("self", "cls")] + ["Example:"]
    has_result = signature.return_annotation not in (None, "None")
    return [part for part in wanted if part not in text] + ["Returns:"] * (
        has_result and not re.search("Returns:|Yields:", text)
    )


def test_every_public_function_documents_its_arguments_its_result_and_an_example():
    assert {name: gaps for name, function in public_functions() if (gaps := gaps_in_docstring(function))} == {}


def test_the_version_and_the_errors_are_exported():
    assert ti_loader.__version__ == importlib.metadata.version("ti-loader")
    with pytest.raises(ti_loader.NotFoundError):
        ti_loader.read_embeddings("no-such-file.pt")
