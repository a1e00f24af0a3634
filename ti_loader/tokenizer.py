"""Exports ti_loader's tokenizer classes under the module name that a saved `model_index.json` can hold.

A pipeline that has one of these tokenizers but is not attached saves this name, so the module must stay for such
folders to open. Diffusers also looks here for `PreTrainedTokenizerFast`, to learn how the class is loaded.
"""

from transformers import PreTrainedTokenizerFast

from ti_loader.pipeline.tokenizer import MultiTokenCLIPTokenizer, MultiTokenT5Tokenizer

__all__ = ["MultiTokenCLIPTokenizer", "MultiTokenT5Tokenizer", "PreTrainedTokenizerFast"]
