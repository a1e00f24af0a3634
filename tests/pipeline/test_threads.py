import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models import pair, vectors
from tests.support.oracle import assert_reads, assert_same, encode, expected


@pytest.fixture(autouse=True)
def _eager_switching():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def together(work, count):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, range(count)))


def test_threads_load_at_once(pipe):
    together(lambda i: [pipe.add_textual_inversion_embedding(f"<{i}-{j}>", vectors(60, seed=i)) for j in range(9)], 8)
    for i in range(8):
        assert_reads(pipe, f"<{i}-8>", vectors(60, seed=i))


def test_padding_is_not_shared(pipe):
    def lengths(i):
        options = {"padding": "max_length", "truncation": True} if i % 2 else {}
        return {len(pipe.tokenizer("a cat", **options).input_ids) for _ in range(500)}

    assert together(lengths, 4) == [{4}, {77}] * 2


def test_threads_use_one_trigger_for_different_vectors(xl):
    wanted = [expected("a", pair(i + 1, seed=i), family="sdxl") for i in range(4)]

    def work(i):
        for _ in range(15):
            with xl.textual_inversion_scope({"<x>": pair(i + 1, seed=i)}):
                assert_same(encode(xl, "a <x>"), wanted[i])

    together(work, 4)
    assert not xl.textual_inversions


def test_tasks_use_one_trigger_for_different_vectors(pipe):
    pipe.add_textual_inversion_embedding("<x>", vectors(2, seed=9))

    async def task(seed):
        with pipe.textual_inversion_scope({"<x>": vectors(3, seed=seed)}):
            await asyncio.sleep(0)
            assert_reads(pipe, "<x>", vectors(3, seed=seed))
        assert_reads(pipe, "<x>", vectors(2, seed=9))

    async def main():
        await asyncio.gather(*map(task, range(4)))

    asyncio.run(main())


def test_scopes_nest_and_end_on_an_error(pipe):
    with pytest.raises(KeyError), pipe.textual_inversion_scope({"<a>": vectors(1), "<b>": vectors(2)}):
        with pipe.textual_inversion_scope({"<a>": vectors(3)}):
            assert_reads(pipe, "<a> <b>", vectors(3), vectors(2))
            assert together(lambda _: list(pipe.textual_inversions), 1) == [[]]
        raise KeyError
    assert_reads(pipe, "<a> <b>", "<a> <b>")


def test_an_encode_in_flight_keeps_its_vectors(xl):
    xl.add_textual_inversion_embedding("<x>", pair(3))

    def swap():
        xl.unload_textual_inversion_embeddings()
        for seed in range(1, 4):
            xl.add_textual_inversion_embedding("<x>", pair(1024, seed=seed))

    def interrupt(*_):
        thread = threading.Thread(target=swap)
        thread.start()
        thread.join()

    with xl.text_encoder.register_forward_pre_hook(interrupt):
        assert_reads(xl, "<x>", pair(3), family="sdxl")
