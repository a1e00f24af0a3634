"""Names the files, inputs and outputs of an export, for both the code that writes one and the code that runs one."""

MANIFEST_FILE = "manifest.json"
MODEL_FILE = "model.onnx"
DATA_FILE = "model.onnx_data"
PROBE_FILE = "probe.safetensors"
CONFIG_FILE = "config.json"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
INCOMING = ".ti_loader-incoming"  # This subfolder holds a finished export while its files move to their places.
SUMS_FIT = "int8_sums_fit_16_bits"  # A graph with this in its metadata is right with any CPU's int8 instructions.
PRECISE = "float32"  # The subfolder of an int8 graph that holds the same graph in float32.
LEARNED = "learned_vectors"  # The input that holds the vectors of the ids past the vocabulary.


def hidden_state(depth: int) -> str:
    """The name of the output that equals transformers' `hidden_states[depth]`."""
    return f"hidden_states.{depth}"
