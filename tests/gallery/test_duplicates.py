from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ti_loader import Embedding
from ti_loader.gallery.duplicates import NEAR, find_duplicates


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 0.05


def groups(*vectors):
    return [(group.kind, group.members) for group in find_duplicates([Embedding("t", part) for part in vectors])]


def at_cosine(base, cosine, seed):
    other = random(*base.shape, seed=seed)
    other -= base * (other * base).sum() / base.square().sum()
    return cosine * base + (1 - cosine**2) ** 0.5 * other * base.norm() / other.norm()


def test_each_pair_is_reported_once_under_its_closest_kind():
    base = random(8, 768)
    found = groups(base.half(), random(8, 768, seed=1), base, at_cosine(base, 0.99, 2), base.clone())
    assert found == [("exact", (2, 4)), ("precision", (2, 0)), ("near", (2, 3))]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_rounded_copy_is_known_even_when_it_is_stored_in_float32(dtype):
    base = random(4, 768)
    assert groups(base.to(dtype).float(), base) == [("precision", (1, 0))]


def test_two_roundings_are_known_without_their_original():
    base = random(4, 768)
    assert groups(base.bfloat16(), base.half()) == [("precision", (1, 0))]


def test_one_changed_value_or_a_scale_is_near_and_no_rounding():
    changed = (base := random(4, 768)).half()
    changed[-1, -1] += 0.01
    assert groups(base, changed) == groups(base, base * 1e30) == groups(base, base * 1e-30) == [("near", (0, 1))]


def test_the_threshold_is_exact():
    base = random(75, 768)
    assert groups(base, at_cosine(base, NEAR + 1e-4, 1), at_cosine(base, NEAR - 1e-4, 2)) == [("near", (0, 1))]


def test_other_shapes_opposites_zeros_and_a_shared_half_are_no_duplicates():
    base = random(2, 768)
    halves = [[base, random(2, 1280, seed=seed)] for seed in (1, 2)]
    assert groups(base, base.view(1, -1), -base, base * 0, *halves) == groups() == []
    assert groups(base * 0, base, base * 0) == [("exact", (0, 2))]


@settings(max_examples=15)
@given(seed=st.integers(0, 10**6), count=st.sampled_from([2, 40, 300]), width=st.sampled_from([8, 700, 1536]))
def test_groups_are_what_comparing_every_pair_gives(seed, count, width):
    chance = np.random.default_rng(seed)
    centres = chance.standard_t(2, (count // 4 + 1, width))  # Trained vectors have a few very large values.
    picked = centres[chance.integers(len(centres), size=count)]
    rows = picked + chance.normal(size=picked.shape) * picked.std(1)[:, None] * chance.uniform(0.1, 0.4, (count, 1))
    unit, expected = rows / np.linalg.norm(rows, axis=1)[:, None], {index: {index} for index in range(count)}
    cosines = unit @ unit.T
    for one, other in combinations(range(count), 2):
        if cosines[one, other] >= NEAR:
            expected |= dict.fromkeys(joined := expected[one] | expected[other], joined)
    wanted = sorted({tuple(sorted(group)) for group in expected.values() if len(group) > 1})
    assert groups(*torch.tensor(rows).float()) == [("near", group) for group in wanted]
