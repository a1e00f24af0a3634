"""Each reason given in `ti_loader/pipeline/patches.py`, on stock classes. If one fails, its patch is outdated."""

import copy
import inspect

import diffusers
import pytest
import safetensors.torch
import torch
from accelerate import cpu_offload
from diffusers.hooks import apply_group_offloading

from tests.support import models
from tests.support.models import modular, pipeline, vectors
from tests.support.oracle import encode, stock
from ti_loader import attach


def ids_of(pipe, text="a cat"):
    return pipe.tokenizer(text, return_tensors="pt").input_ids


def test_from_pipe_shares_the_tokenizer_and_knows_a_class_by_its_name():
    class Mine(diffusers.StableDiffusionPipeline): ...

    assert diffusers.AutoPipelineForImage2Image.from_pipe(stock()).tokenizer is stock().tokenizer
    with pytest.raises(ValueError, match="Mine"):
        diffusers.AutoPipelineForImage2Image.from_pipe(pipeline(cls=Mine))


def test_from_pipe_builds_a_stock_class_and_sets_each_component_as_an_attribute(monkeypatch):
    names, set_attribute = [], diffusers.DiffusionPipeline.__setattr__
    source = pipeline()
    monkeypatch.setattr(
        diffusers.DiffusionPipeline, "__setattr__", lambda *call: names.append(call[1]) or set_attribute(*call)
    )
    assert type(diffusers.AutoPipelineForImage2Image.from_pipe(source)) is diffusers.StableDiffusionImg2ImgPipeline
    assert "tokenizer" in names


def test_the_rust_tokenizer_is_a_private_attribute_with_no_setter():
    tokenizer = models.tokenizer()
    assert tokenizer.backend_tokenizer is tokenizer._tokenizer
    assert type(tokenizer).backend_tokenizer.fset is None


def test_the_stock_loader_names_a_files_contents_in_a_private_method():
    names, _ = stock()._retrieve_tokens_and_embeddings([None], [{"<a>": vectors(1)}], stock().tokenizer)
    assert names == ["<a>"]


def test_compel_cuts_the_prompt_for_sdxls_pooled_vector():
    from compel import EmbeddingsProvider

    assert "self.get_token_ids(" in (source := inspect.getsource(EmbeddingsProvider.get_pooled_embeddings))
    assert "truncation_override=True" in source


def test_clip_pools_at_the_largest_id_when_its_end_token_is_2():
    output = stock().text_encoder(torch.tensor([[5, 9, 2]]))
    assert output.pooler_output.equal(output.last_hidden_state[:, 1])


def test_a_compiled_graph_does_not_notice_a_new_hook():
    torch.compiler.reset()
    encoder, ids = pipeline().text_encoder, ids_of(stock())
    compiled = torch.compile(encoder, backend="eager", fullgraph=True)
    before = compiled(ids)[0]
    encoder.embeddings.register_forward_hook(lambda *call: call[2] ** 2)
    assert compiled(ids)[0].equal(before) and not encoder(ids)[0].equal(before)


def test_clip_skip_reads_an_attribute_that_the_encoder_lacks():
    with pytest.raises(AttributeError, match="text_model"):
        encode(stock(), "a cat", clip_skip=1)


def test_encoders_pass_their_ids_by_name_to_a_module_that_takes_vectors_too():
    flux, seen = pipeline("flux"), []
    for encoder, module in ((flux.text_encoder, "embeddings"), (flux.text_encoder_2, "encoder")):
        inputs = getattr(encoder, module)
        inputs.register_forward_pre_hook(lambda *call: seen.append("input_ids" in call[2]), with_kwargs=True)
        encoder(torch.tensor([[1, 2]]))
        assert "inputs_embeds" in inspect.signature(inputs.forward).parameters
    assert seen == [True, True]


def test_offload_leaves_its_marks_where_they_are_looked_for():
    grouped, sequential = pipeline().text_encoder, pipeline().text_encoder
    apply_group_offloading(grouped, torch.device("cpu"), num_blocks_per_group=1)
    cpu_offload(sequential, torch.device("cpu"))
    table = sequential.get_input_embeddings()
    assert "_diffusers_hook" in vars(grouped)
    assert {"_hf_hook", "_old_forward", "forward"} <= set(vars(table)) and table._hf_hook.offload
    assert table.weight.is_meta and table._hf_hook.weights_map["weight"].equal(
        stock().text_encoder.get_input_embeddings().weight
    )


def test_a_modules_hooks_members_and_writes_show_in_private_attributes():
    module = torch.nn.Sequential(torch.nn.Linear(1, 1))
    module.register_forward_pre_hook(print)
    module.register_forward_hook(repr)
    assert [*module._forward_pre_hooks.values(), *module._forward_hooks.values()] == [print, repr]
    weight = module._modules["0"]._parameters["weight"]
    before = weight._version
    weight.detach().mul_(2)
    assert weight._version == before + 1


def test_transformers_hooks_the_layers_for_hidden_states():
    pipe = pipeline()
    pipe.text_encoder(ids_of(pipe), output_hidden_states=True)
    hooks = pipe.text_encoder.encoder.layers[0]._forward_hooks.values()
    assert {hook.__module__.partition(".")[0] for hook in hooks} == {"transformers"}


def test_a_compiled_call_answers_for_a_module_until_it_is_copied_or_compiled_again():
    module = torch.nn.Identity()
    module._compiled_call_impl = str
    assert (module(1), copy.deepcopy(module)(1)) == ("1", 1)
    module.compile(backend="eager")
    assert module._compiled_call_impl is not str


def test_a_modular_pipeline_runs_its_private_blocks_and_shows_copies():
    pipe = modular("sdxl")
    assert pipe.blocks is not pipe.blocks and not hasattr(pipe, "encode_prompt")
    assert (
        next(iter(inspect.signature(pipe._blocks.sub_blocks["text_encoder"].encode_prompt).parameters)) == "components"
    )


def test_free_noise_encodes_the_two_sides_in_separate_calls():
    assert inspect.getsource(diffusers.AnimateDiffPipeline._encode_prompt_free_noise).count("self.encode_prompt(") == 2


@pytest.mark.parametrize("form", ["", "Img2Img", "Inpaint", "PAG", "InstructPix2Pix"])
@pytest.mark.parametrize("family", ["sd", "sdxl"])
def test_stock_methods_still_have_the_arguments_by_which_their_recipe_is_known(family, form):
    cls = getattr(diffusers, models.FAMILIES[family][0].replace("Pipeline", f"{form}Pipeline"))
    pipe = attach(pipeline(family, cls=cls, **{"pag_applied_layers": []} if form == "PAG" else {}))
    pipe.add_textual_inversion_embedding("<x>", models.vectors_for(family, 75))
    assert pipe.explain_prompt("a <x>").windows == 2
    method = pipe.encode_prompt if hasattr(pipe, "encode_prompt") else pipe._encode_prompt
    found = method("a <x>", device="cpu", num_images_per_prompt=1, do_classifier_free_guidance=True)
    assert (found if torch.is_tensor(found) else found[0]).shape[1] == 154


def test_a_loras_header_comes_in_a_private_dict_class_and_is_lost_in_a_copy(tmp_path):
    safetensors.torch.save_file({"a": vectors(1)}, path := tmp_path / "a.safetensors", {"key": "value"})
    state = diffusers.loaders.lora_base._fetch_state_dict(path, {})
    assert isinstance(state, diffusers.utils.state_dict_utils._TorchStateDict) and state.metadata == {"key": "value"}
    assert type(state.copy()) is dict and "_or_dict.copy()" in inspect.getsource(stock().load_lora_weights)


def test_a_lora_that_fails_leaves_offload_off():
    (pipe := pipeline()).enable_model_cpu_offload(device="cpu")
    assert pipe._all_hooks and pipe._offload_device.type == "cpu"
    with pytest.raises(RuntimeError, match="size mismatch"):
        pipe.load_lora_weights({f"unet.conv_in.lora_{side}.weight": torch.zeros(2, 2, 1, 1) for side in "AB"})
    assert "_hf_hook" not in vars(pipe.unet)
