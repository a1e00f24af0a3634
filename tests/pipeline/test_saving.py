import json
import shutil
from functools import partial
from itertools import compress, product

import diffusers
import pytest
import safetensors.torch
import torch

from tests.pipeline.test_neighbours import group
from tests.support import models, oracle
from tests.support.models import pair, pipeline, vectors, vectors_for
from tests.support.oracle import assert_same, encode, stock
from ti_loader import TextualInversionLoaderMixin, TILoaderError, attach

# Weights that are mapped from a file are aligned otherwise, so stock SDXL's projection moves by a last bit too.
assert_reads = partial(oracle.assert_reads, tolerance=1e-6)


def reopened(pipe, folder, cls=diffusers.DiffusionPipeline):
    pipe.save_pretrained(folder)
    return cls.from_pretrained(folder)


@pytest.mark.parametrize("family", ["sd", "sdxl"])
def test_stock_diffusers_fires_what_was_saved_and_attach_takes_it_back(family, tmp_path):
    pipe, toy, other = attach(pipeline(family)), vectors_for(family, 3), vectors_for(family, 2, seed=1)
    pipe.load_textual_inversion_embeddings({"<gone>": other, "<Toy>": toy})
    pipe.unload_textual_inversion_embeddings("<gone>")
    plain = reopened(pipe, tmp_path)
    assert type(plain) is type(stock(family)) and "ti_loader" not in (tmp_path / "model_index.json").read_text()
    assert_reads(plain, "a <toy> cat", "a", toy, "cat", family=family)
    assert_reads(pipe, "a <toy>", "a", toy, family=family)

    ours = attach(plain)
    assert dict(ours.textual_inversions) == dict(pipe.textual_inversions)
    ours.add_textual_inversion_embedding("<new>", other)
    assert_reads(ours, "<TOY>_1 <new>", toy, "_1", other, family=family)
    ours.unload_textual_inversion_embeddings("<toy>")
    again = attach(reopened(ours, tmp_path / "again"))
    assert_reads(again, "<toy> <new>", "<toy>", other, family=family)


def test_the_mixin_class_saves_stock_names_and_reads_them_back(tmp_path):
    class Pipe(TextualInversionLoaderMixin, diffusers.StableDiffusionXLPipeline): ...

    pipe = pipeline("sdxl", cls=Pipe)
    pipe.add_textual_inversion_embedding("My Style", pair(3))
    assert_reads(reopened(pipe, tmp_path, Pipe), "my  style", pair(3), family="sdxl")
    assert type(diffusers.AutoPipelineForText2Image.from_pretrained(tmp_path)) is diffusers.StableDiffusionXLPipeline


def test_scoped_and_unloaded_rows_are_not_saved(pipe, tmp_path):
    pipe.add_textual_inversion_embedding("<a>", vectors(3))
    pipe.unload_textual_inversion_embeddings()
    with pipe.textual_inversion_scope({"<b>": vectors(2)}):
        plain = reopened(pipe, tmp_path)
    assert_same(plain.text_encoder.state_dict(), stock().text_encoder.state_dict())
    assert plain.tokenizer.get_vocab() == stock().tokenizer.get_vocab()


def test_triggers_that_diffusers_cannot_name_are_kept_with_a_warning(pipe, tmp_path):
    pipe.load_textual_inversion_embeddings({"foo": vectors(3), "foo_1": vectors(2, seed=1)})
    with pytest.warns(UserWarning, match=r"cannot express the triggers \['foo_1'\]"):
        plain = reopened(pipe, tmp_path)
    assert_reads(attach(plain), "foo foo_1", vectors(3), vectors(2, seed=1))


def test_a_checkpoints_own_tokens_are_saved_too(tmp_path):
    pipe = pipeline()
    pipe.load_textual_inversion({"<own>": vectors(2, seed=1)})
    attach(pipe).add_textual_inversion_embedding("<a>", vectors(3))
    assert_reads(reopened(pipe, tmp_path), "<own> <a>", vectors(2, seed=1), vectors(3))


def test_saving_under_group_offload(pipe, tmp_path):
    group(pipe)
    pipe.add_textual_inversion_embedding("<a>", vectors(3))
    assert_reads(reopened(pipe, tmp_path), "<a>", vectors(3))


def test_diffusers_own_save_pretrained_saves_what_the_pipeline_fires(pipe, tmp_path):
    pipe.load_textual_inversion_embeddings({"<gone>": vectors(2, seed=1), "<a>": vectors(3)})
    pipe.unload_textual_inversion_embeddings("<gone>")
    diffusers.DiffusionPipeline.save_pretrained(pipe, tmp_path)
    plain = diffusers.DiffusionPipeline.from_pretrained(tmp_path)
    assert_same(encode(plain, "<a> <gone>"), encode(pipe, "<a> <gone>"))
    assert_reads(attach(plain), "<a>", vectors(3))
    saved = safetensors.torch.load_file(tmp_path / "text_encoder" / "model.safetensors")
    (table,) = [value for name, value in saved.items() if "token_embedding" in name]
    assert not torch.isin(vectors(2, seed=1)[0], table[len(stock().tokenizer) :]).any()


def test_a_newer_format_is_refused(pipe, tmp_path):
    pipe.add_textual_inversion_embedding("<a>", vectors(3))
    pipe.save_pretrained(tmp_path)
    path = tmp_path / "tokenizer" / "tokenizer_config.json"
    config = json.loads(path.read_text())
    config["ti_loader"]["format"] += 1
    path.write_text(json.dumps(config))
    with pytest.raises(TILoaderError, match=r"format version 2.*Upgrade"):
        attach(diffusers.DiffusionPipeline.from_pretrained(tmp_path))


@pytest.mark.parametrize("family", ["sd3", "flux"])
def test_a_pipeline_with_t5_is_saved_for_stock_diffusers(family, tmp_path):
    pipe = attach(pipeline(family))
    pipe.add_textual_inversion_embedding("<a>", vectors_for(family, 2))
    plain = reopened(pipe, tmp_path)
    assert "ti_loader" not in (tmp_path / "model_index.json").read_text()
    assert_same(encode(attach(plain), "<a> cat"), encode(pipe, "<a> cat"), 1e-6)


def test_a_modular_pipeline_is_saved_for_stock_diffusers(tmp_path):
    pipe = attach(models.modular("sdxl"))
    pipe.add_textual_inversion_embedding("<a>", pair(2))
    pipe.save_pretrained(str(tmp_path))
    again = diffusers.ModularPipeline.from_pretrained(str(tmp_path))
    again.load_components()
    assert type(again) is diffusers.StableDiffusionXLModularPipeline
    assert dict(attach(again).textual_inversions) == dict(pipe.textual_inversions)


@pytest.mark.parametrize("later", [("<b>",), ("<b>", "<a>"), ("<c>", "<a>")])
def test_a_save_that_was_killed_over_another_fires_the_right_vectors_or_is_refused(later, tmp_path):
    own = {name: vectors(2, seed=seed) for seed, name in enumerate(("<a>", "<b>", "<c>"))}
    for folder, names in (("old", ("<a>", "<b>")), ("new", later)):
        pipe = attach(pipeline())
        pipe.load_textual_inversion_embeddings({name: own[name] for name in names})
        pipe.save_pretrained(tmp_path / folder)
    parts, refused = ("text_encoder/*", "tokenizer/tokenizer_config.json", "tokenizer/tokenizer.json"), []
    for chosen in product((0, 1), repeat=3):
        mixed = shutil.copytree(tmp_path / "old", tmp_path / str(chosen))
        for path in (path for part in compress(parts, chosen) for path in (tmp_path / "new").glob(part)):
            shutil.copy(path, mixed / path.relative_to(tmp_path / "new"))
        try:
            pipe = attach(diffusers.DiffusionPipeline.from_pretrained(mixed))
        except TILoaderError:
            refused.append(chosen)
            continue
        for name in later if chosen[2] else ("<a>", "<b>"):
            assert_reads(pipe, name, own[name])
    assert (1, 0, 0) in refused and (0, 0, 0) not in refused and (1, 1, 1) not in refused


def test_half_of_an_embedding_from_a_killed_save_is_refused(xl, tmp_path):
    xl.save_pretrained(tmp_path / "old")
    xl.add_textual_inversion_embedding("<a>", pair(2))
    xl.save_pretrained(tmp_path / "new")
    for name in ("text_encoder", "text_encoder_2", "tokenizer"):
        shutil.copytree(tmp_path / "new" / name, tmp_path / "old" / name, dirs_exist_ok=True)
    with pytest.raises(TILoaderError, match=r"other embeddings than tokenizer_2.*save the pipeline again"):
        attach(diffusers.DiffusionPipeline.from_pretrained(tmp_path / "old"))


@pytest.mark.parametrize("dtypes", list(product((torch.float16, torch.bfloat16), repeat=2)))
def test_a_save_opens_after_any_rounding(dtypes, pipe, tmp_path):
    wide = vectors(70) * torch.logspace(-7, 2, 70)[:, None]
    pipe.add_textual_inversion_embedding("<a>", wide)
    plain = reopened(pipe, tmp_path)
    plain.text_encoder.to(dtypes[0]).to(dtypes[1])
    assert list(attach(plain).textual_inversions) == ["<a>"]


def test_a_save_that_stock_diffusers_has_added_to_still_opens(pipe, tmp_path):
    pipe.add_textual_inversion_embedding("<a>", vectors(2))
    plain = reopened(pipe, tmp_path)
    plain.load_textual_inversion({"<b>": vectors(2, seed=1)})
    assert_reads(attach(reopened(plain, tmp_path / "again")), "<a> <b>", vectors(2), vectors(2, seed=1))
