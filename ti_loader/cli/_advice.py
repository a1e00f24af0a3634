"""The library's messages advise a Python caller. This words their advice for someone at a command line.

It works on the text, because a message also arrives inside a warning, a list of problems or a row of JSON.
"""

import re

_RENAME = "with `ti-loader convert SOURCE NEW.safetensors --trigger '{}'`"
_OPTIONS = (
    "vectors|steps|init|kind|size|batch_size|accumulate|learning_rate|precision|checkpoint_every|weights|dtype|"
    "cache_size|refresh_seconds"
)
# What the library says, as a pattern, and what takes its place.
REWORDINGS = {
    r"Load it as \{'(<.*>)': source\}, or shadow the word with allow_replacement=True\.": (
        "Put its trigger in brackets " + _RENAME.format(r"\1") + "."
    ),
    r"Pass allow_replacement=True to replace it, or load it as \{'<other-name>': source\}\.": (
        f"Leave one of them out, or rename it {_RENAME.format('<other-name>')}."
    ),
    r"Pass allow_replacement=True to replace it, or unload that one first\.": "Leave one of them out.",
    r"Pass allow_replacement=True to shadow the word\.": "Use a copy of the LoRA whose embedding has another name.",
    r"Give one of them another name\.": f"Rename one of them {_RENAME.format('<other-name>')}.",
    r"load it as \{'<trigger>': source\}": f"name it {_RENAME.format('<trigger>')}",
    r"Load it as \{'<trigger>': source\}": f"Name it {_RENAME.format('<trigger>')}",
    r"or load it without a name": "or give no name",
    r"Load it with `pipe\.load_lora_weights`": "Give it to `ti-loader generate` as --lora",
    r"load the LoRA with load_lora_weights": "give the LoRA's file to `ti-loader generate` as --lora",
    r"Load it with `from_single_file`": "Give it as --model",
    r"alone load with `load_textual_inversion_embeddings`": "alone load with --embedding",
    r"Check it, or load it\.": "Check it, or give its file as --embedding.",
    r"with use_prompt_syntax on a pipeline, .*--syntax on the command line": "with --syntax",
    r", or give it to T5 with a max_sequence_length that holds it": "",
    r" SD 1\.x, 2\.x and SDXL pipelines take long prompts whole after ti_loader\.attach\(pipe\);.*T5 alone\.": "",
    r"SD3 and Flux need T5 too: use pipe\.enable_onnx_text_encoder\(folder\)": "Export one of those models",
    r"or pass device='cpu'": "or leave out --gpus",
    r"run `aws configure`, or pass boto3_session": "or run `aws configure`",
    r"For other ids, pass id\.encode\(\)\.hex\(\)": "Write any other id in hexadecimal",
    r"See `history`": "See `ti-loader history`",
    r"sync with force": "sync with --force",
    r"pass force=True": "pass --force",
}


def for_commands(message: str) -> str:
    for pattern, advice in REWORDINGS.items():
        message = re.sub(pattern, advice, message)
    return re.sub(rf"^(?:{_OPTIONS})(?= is )", lambda name: "--" + name[0].replace("_", "-"), message)
