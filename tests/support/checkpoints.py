"""An SD 1.x pipeline's weights under the keys of a single-file checkpoint."""

import re

_RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
_UNET = {
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
    "mid_block.resnets.0": "middle_block.0",
    "mid_block.attentions.0": "middle_block.1",
    "mid_block.resnets.1": "middle_block.2",
}
_VAE = {
    "conv_norm_out": "norm_out",
    "conv_shortcut": "nin_shortcut",
    "mid_block.resnets.0": "mid.block_1",
    "mid_block.resnets.1": "mid.block_2",
    "mid_block.attentions.0": "mid.attn_1",
    "group_norm": "norm",
    "to_out.0": "proj_out",
    ".to_": ".",
    "samplers.0": "sample",
    "_blocks": "",
    "resnets": "block",
}


def _replaced(key, names):
    for old, new in names.items():
        key = key.replace(old, new)
    return key


def _unet_key(key, unet):
    key, layers = _replaced(key, _RESNET) if "resnets" in key else key, unet.config.layers_per_block + 1
    if not (match := re.fullmatch(r"(down|up)_blocks\.(\d)\.(\w+)\.(\d)\.(.*)", key)):
        return _replaced(key, _UNET)
    side, block, kind, index, rest = match.groups()
    first = int(block) * layers
    if kind == "downsamplers":
        return f"input_blocks.{first + layers}.0.{rest.replace('conv', 'op')}"
    if kind == "upsamplers":
        return f"output_blocks.{first + layers - 1}.{1 + hasattr(unet.up_blocks[int(block)], 'attentions')}.{rest}"
    place = f"input_blocks.{first + int(index) + 1}" if side == "down" else f"output_blocks.{first + int(index)}"
    return f"{place}.{int(kind == 'attentions')}.{rest}"


def single_file(pipe):
    last = len(pipe.vae.decoder.up_blocks) - 1
    weights = {f"model.diffusion_model.{_unet_key(k, pipe.unet)}": v for k, v in pipe.unet.state_dict().items()}
    weights |= {f"cond_stage_model.transformer.text_model.{k}": v for k, v in pipe.text_encoder.state_dict().items()}
    for key, value in pipe.vae.state_dict().items():
        name = _replaced(re.sub(r"(?<=up_blocks\.)\d", lambda block: str(last - int(block[0])), key), _VAE)
        weights[f"first_stage_model.{name}"] = value[..., None, None] if value.ndim == 2 else value
    return weights
