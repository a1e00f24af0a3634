"""The classes of text encoder and tokenizer that ti_loader supports, and where each encoder keeps its token table."""

from typing import Any, cast

import torch
from diffusers.modular_pipelines.modular_pipeline import ModularPipeline
from diffusers.pipelines.pipeline_utils import DiffusionPipeline
from diffusers.utils.torch_utils import get_module_execution_device
from torch import nn
from transformers import CLIPTextModel, CLIPTextModelWithProjection, CLIPTokenizer, T5EncoderModel, T5Tokenizer

from ti_loader.pipeline import patches
from ti_loader.prompts.recipes import EncoderKind

# `isinstance` takes these, so they are not `type` statements.
Encoder = CLIPTextModel | CLIPTextModelWithProjection | T5EncoderModel
TextTokenizer = CLIPTokenizer | T5Tokenizer
Pipeline = DiffusionPipeline | ModularPipeline


def unwrapped(component: object) -> Encoder | None:
    """The text encoder inside a component that `torch.compile` or PEFT may have wrapped, or None if it has none."""
    while isinstance(component, nn.Module) and not isinstance(component, Encoder):
        component = next(component.children(), None)
    return component if isinstance(component, Encoder) else None


def kind_of(encoder: Encoder) -> EncoderKind:
    if isinstance(encoder, T5EncoderModel):
        return "t5"
    return "projected clip" if isinstance(encoder, CLIPTextModelWithProjection) else "clip"


def trunk(encoder: Encoder) -> Any:
    """A CLIP encoder without its projection layer. An encoder that has no projection is returned as it is."""
    return encoder.text_model if isinstance(encoder, CLIPTextModelWithProjection) else encoder


def input_module(encoder: Encoder) -> nn.Module:
    """The module that turns token ids into vectors. It also accepts ready vectors as `inputs_embeds`."""
    return encoder.encoder if isinstance(encoder, T5EncoderModel) else trunk(encoder).embeddings


def table_in(inputs: nn.Module) -> nn.Embedding:
    """The token table of an `input_module`. It may be an adapter that wraps the `nn.Embedding` and acts like one."""
    return cast(nn.Embedding, inputs.token_embedding if hasattr(inputs, "token_embedding") else inputs.embed_tokens)


def token_table(encoder: Encoder) -> nn.Embedding:
    """The module that holds the encoder's vector for each token id."""
    return table_in(input_module(encoder))


def path_to_table(encoder: Encoder) -> list[nn.Module]:
    """The modules from the encoder down to its token table."""
    return [encoder, trunk(encoder), input_module(encoder), token_table(encoder)]


def execution_device(encoder: Encoder) -> torch.device:
    """The device that the encoder runs on. Diffusers' function for this is slow, so it is used only under offload."""
    if any(map(patches.has_offload_hook, path_to_table(encoder))):
        return get_module_execution_device(encoder)
    return token_table(encoder).weight.device


def set_token_table(encoder: Encoder, weight: nn.Parameter) -> None:
    """Replace the table's weight. `resize_token_embeddings` would fill a new table from the random generator."""
    for table in {token_table(encoder), encoder.get_input_embeddings()}:  # Two of T5's modules share the weight.
        table.weight, table.num_embeddings = weight, len(weight)
    encoder.config.vocab_size = trunk(encoder).config.vocab_size = len(weight)
