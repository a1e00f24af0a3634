import torch

from tests.support.environment import SHARED, needs_shared
from tests.support.graphs import error, operators, plain
from tests.support.models import CLIP_L, pipeline
from tests.support.oracle import assert_same, picture, spliced
from ti_loader import MultiTokenCLIPTokenizer, attach
from ti_loader.onnx import export


@needs_shared
def test_real_files_from_s3_and_disk_into_a_picture_and_out_to_onnx(s3, tmp_path):
    """CLIP-L's true size and vocabulary, with random weights."""
    a1111, concept = (
        SHARED / "embeddings" / "charturnerv2.pt",
        SHARED / "embeddings" / "birb-style" / "learned_embeds.bin",
    )
    pipe, stock = attach(pipeline(full=True, size=CLIP_L)), pipeline(full=True, size=CLIP_L)
    report = pipe.load_textual_inversion_embeddings([s3.put("team/charturnerv2.pt", a1111.read_bytes()), concept])
    assert report.loaded == ["charturnerv2", "<birb-style>"]
    turner = torch.load(a1111, "cpu")["string_to_param"]["*"].detach()
    birb = torch.load(concept, "cpu")["<birb-style>"][None]
    prompt = "CharTurnerV2 of a cat, <birb-style>"
    with spliced(stock, turner, "of a cat,", birb) as text, torch.no_grad():
        assert_same(picture(pipe, prompt), picture(stock, text))
        wanted = stock.encode_prompt(text, "cpu", 1, False)[0]

    export(pipe, tmp_path)
    counts = operators(path := tmp_path / "text_encoder" / "model.onnx")
    assert (counts["MultiHeadAttention"], counts["Softmax"]) == (12, 0)
    ids = MultiTokenCLIPTokenizer.from_pretrained(tmp_path / "tokenizer")(
        prompt, padding="max_length", return_tensors="pt"
    )
    assert error(plain(path, input_ids=ids.input_ids)["last_hidden_state"], wanted) < 1e-5
