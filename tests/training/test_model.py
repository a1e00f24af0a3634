import logging

import diffusers
import pytest
import torch
from torch.utils.data import default_collate

from tests.support.models import pipeline
from tests.support.oracle import assert_reads, assert_same, clip_pairs, spliced
from ti_loader import TILoaderError
from ti_loader.training import ImageTextDataset, TextualInversionModel


def batch_for(pipe, pictures):
    data = ImageTextDataset(pictures, pipe.tokenizer, "<x>", size=16, tokenizer_2=getattr(pipe, "tokenizer_2", None))
    return default_collate([data[0]])


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", ["sd", "sd2", "sdxl"])
def test_loss_and_gradient_equal_those_of_stock_modules(family, checkpointing, pictures):
    pipe, stock = pipeline(family), pipeline(family)
    model = TextualInversionModel(pipe, "<x>", vectors=3, init="red cat", gradient_checkpointing=checkpointing)
    torch.manual_seed(0)
    latents, noise, times = torch.randn(1, 4, 8, 8), torch.randn(1, 4, 8, 8), torch.tensor([400])
    batch = batch_for(pipe, pictures) | {"latents": latents, "noise": noise, "timesteps": times}
    (loss := model.loss(model(batch), batch)).backward()

    rows = tuple(
        encoder.get_input_embeddings().weight[tok.encode("red cat red")[1:-1]].detach().requires_grad_()
        for tok, encoder in clip_pairs(stock)
    )
    with spliced(stock, "a", rows, "on blue") as text:
        states, *rest = stock.encode_prompt(
            text, device="cpu", num_images_per_prompt=1, do_classifier_free_guidance=False
        )
    added = {"text_embeds": rest[1], "time_ids": torch.tensor([[32, 32, 0, 0, 16, 16]])} if family == "sdxl" else None
    scheduler = diffusers.DDPMScheduler.from_config(stock.scheduler.config)
    found = stock.unet(scheduler.add_noise(latents, noise, times), times, states, added_cond_kwargs=added).sample
    wanted = (found - (scheduler.get_velocity(latents, noise, times) if family == "sd2" else noise)).square().mean()
    wanted.backward()
    torch.testing.assert_close([loss, *(p.grad for p in model.parameters())], [wanted, *(row.grad for row in rows)])
    modules = [module for module in pipe.components.values() if isinstance(module, torch.nn.Module)]
    assert all(weight.grad is None for module in modules for weight in module.parameters())
    assert pipe.unet.is_gradient_checkpointing == checkpointing


def test_the_methods_for_your_own_loop(pipe, pictures, caplog):
    with caplog.at_level(logging.INFO, "ti_loader.training"):
        model = TextualInversionModel(pipe, "<x>", vectors=2)
    assert " in total, 64 trainable" in caplog.text
    batch = batch_for(pipe, pictures)
    assert model.get_model_inputs() == {"pixel_values", "input_ids"}
    with pytest.raises(ValueError, match="batch is a list"):
        model([batch])
    with pytest.raises(ValueError, match="lacks input_ids"):
        model({"pixel_values": batch["pixel_values"]})
    with pytest.raises(TILoaderError, match="eval mode"):
        model.validate(batch)
    losses = torch.stack([model.loss(model(batch), batch) for _ in range(2)]).detach()
    prediction, target = model.eval().validate(batch)
    assert model.metrics(train=True).compute() == pytest.approx(float(losses.mean()))
    assert model.metrics(train=False).compute() == pytest.approx(float((prediction - target).square().mean()))


def test_more_words_than_vectors_are_averaged(pipe):
    mean = pipe.text_encoder.get_input_embeddings().weight[pipe.tokenizer.encode("red cat")[1:-1]].mean(0, True)
    assert_same(TextualInversionModel(pipe, "<x>", init="red cat").embedding().vectors[0], mean)
    assert_reads(pipe, "<x>", mean)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [("flux", {}, "cannot be trained"), ("sd", {"vectors": 76}, "vectors is 76"), ("sd", {"init": " "}, "init is")],
)
def test_what_cannot_be_trained_is_refused(family, options, message):
    with pytest.raises(ValueError, match=message):
        TextualInversionModel(pipeline(family), "<x>", **options)


def test_a_vocabulary_word_is_no_trigger(pipe):
    with pytest.raises(ValueError, match="Use '<sks>'"):
        TextualInversionModel(pipe, "sks")


@pytest.mark.parametrize("start", ["fork", "forkserver"])
@pytest.mark.parametrize("as_tenant", [False, True])
def test_it_keeps_learning_after_sync_with_persistent_workers(pipe, pictures, as_tenant, start):
    pipe = pipe.with_textual_inversions() if as_tenant else pipe
    model = TextualInversionModel(pipe, "<x>", vectors=2)
    data = ImageTextDataset(pictures, pipe.tokenizer, "<x>", size=16)
    loader = torch.utils.data.DataLoader(data, num_workers=1, persistent_workers=True, multiprocessing_context=start)
    for _ in range(3):
        batch = next(iter(loader))
        (gradient,) = torch.autograd.grad(model.loss(model(batch), batch), list(model.parameters()))
        assert gradient.norm(dim=1).min() > 0
        model.sync()


def test_a_batch_with_no_trigger_is_refused(pipe, pictures):
    model = TextualInversionModel(pipe, "<x>")
    plain = pipe.tokenizer("a cat", padding="max_length", return_tensors="pt").input_ids
    with pytest.raises(ValueError, match="No caption of this batch holds '<x>'"):
        model(batch_for(pipe, pictures) | {"input_ids": plain})
