"""Numbers that no run could use are refused by name, before any work is done."""

import pytest

from tests.support.models import tokenizer
from tests.training.test_loop import command, trained
from ti_loader import BadValueError
from ti_loader.training import ImageTextDataset, Settings, TextualInversionModel

# Python refuses to print an integer of more than 4,300 digits, so a message cannot quote the second.
ABSURD = {"400 digits": 10**400, "5000 digits": -(10**5000), "1e39": 1e39, "nan": float("nan"), "True": True}
absurd = pytest.mark.parametrize("value", ABSURD.values(), ids=ABSURD)


@absurd
@pytest.mark.parametrize(
    "name", ["learning_rate", "vectors", "steps", "size", "batch_size", "accumulate", "seed", "checkpoint_every"]
)
def test_an_absurd_setting_is_refused(name, value):
    with pytest.raises(BadValueError, match=f"^{name} is .{{1,40}} Pass "):
        Settings(**{name: value})


@pytest.mark.parametrize(
    ("name", "value"), [("learning_rate", 1e-50), ("size", 80_000), ("batch_size", 10**9), ("accumulate", 10**9)]
)
def test_a_setting_that_would_learn_nothing_or_never_end_a_step_is_refused(name, value):
    with pytest.raises(BadValueError, match=f"^{name} is "):
        Settings(**{name: value})


@absurd
def test_the_parts_for_your_own_loop_refuse_absurd_numbers(value, pipe, pictures):
    with pytest.raises(BadValueError, match=r"^size is "):
        ImageTextDataset(pictures, tokenizer(), "<x>", size=value)
    with pytest.raises(BadValueError, match=r"^vectors is "):
        TextualInversionModel(pipe, "<x>", vectors=value)


def test_the_command_refuses_a_learning_rate_that_float32_cannot_hold(run, pictures, tmp_path):
    assert "--learning-rate is 1e+39" in run(*command(pictures, "x", "--learning-rate", "1e39"), code=1).err
    assert list(tmp_path.iterdir()) == [pictures]


def test_large_numbers_that_make_sense_are_taken(pictures):
    result = trained(pictures, "x", steps=1, learning_rate=100, seed=-(2**128), checkpoint_every=2**63 - 1)
    assert list(result.checkpoints) == [1]
