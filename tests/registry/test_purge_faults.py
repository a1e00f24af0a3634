"""Erasure against kills, faults and a racing publish."""

import itertools
from contextlib import suppress

import pytest

from tests.formats.samples import A, B
from tests.registry.helpers import FAULTS, killed_at, publish_secret, rows, traces
from tests.support.oracle import assert_same
from ti_loader import Embedding, Registry, TILoaderError
from ti_loader.errors import NotFoundError


@pytest.mark.parametrize("target", ["a@2", "a", None])
def test_a_purge_that_is_killed_at_each_step_can_be_run_again(target, place):
    for step in itertools.count(1):

        def opened(step=step):
            return Registry(place.location).namespace(f"n{step}")

        def purge(opened=opened):
            return opened().purge(target) if target else opened().purge_all()

        opened().publish(B, "a")
        publish_secret(opened())
        was_killed = killed_at(step, place, purge)
        assert opened().verify() == {}
        if was_killed:
            purge()
        assert traces(place.everything()) == [] and opened().verify() == {}
        assert [version.version for version in opened().history("a")] == ([1] if target == "a@2" else [])
        assert [event.action for event in opened().log("a")].count("purge") == 1
        if not was_killed:
            assert step > 3
            break


@pytest.mark.parametrize("whole", [False, True])
def test_what_a_killed_first_publish_left_is_purged_too(whole, place):
    for step in itertools.count(1):
        acme = Registry(place.location).namespace(f"n{step}")
        was_killed = killed_at(step, place, lambda acme=acme: publish_secret(acme))
        with suppress(NotFoundError):
            acme.purge_all() if whole else acme.purge("a")
        assert traces(place.everything()) == []
        if not was_killed:
            assert step > 5
            break


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_at_each_request_of_a_purge(fault, minio):
    minio.keep_versions()
    for step in itertools.count(1):
        registry, requests = Registry(f"{minio.uri}/{step}"), itertools.count(1)
        registry.publish(B, "a")
        publish_secret(registry)

        def inject(request, step=step, requests=requests):
            is_due = next(requests) == step and (fault != "409" or request.command == "PUT")
            return FAULTS[fault](minio.proxy, request) if is_due else None

        minio.proxy.fault = inject
        try:
            assert registry.purge("a@2") == [2]
        except TILoaderError:
            assert fault == "disk full"
            registry.purge("a@2")
        minio.proxy.fault = lambda _: None
        assert traces(minio.everything()) == []
        assert [event.action for event in registry.log("a")] == ["publish", "publish", "alias", "purge"]
        if next(requests) <= step:
            assert step > 8
            break


@pytest.mark.parametrize("again", [A, B], ids=["the same vectors", "others"])
@pytest.mark.parametrize("inner", ["purge", "publish"])
def test_a_purge_and_a_publish_at_each_step_of_the_other(inner, again, minio):
    """Whichever comes last in the record wins whole: the version can be read, or nothing of it is stored."""
    minio.keep_versions()
    for step in itertools.count(1):
        location, requests, results = f"{minio.uri}/{step}", itertools.count(1), {}
        publish_secret(Registry(location))
        actions = {
            "purge": lambda location=location: Registry(location).purge("a"),
            "publish": lambda location=location: Registry(location).publish(
                Embedding("SECRET-trigger", again, metadata={"who": "SECRET"}), "a"
            ),
        }

        def interpose(_, step=step, requests=requests, results=results, actions=actions):
            if next(requests) == step:
                minio.proxy.fault = lambda _: None
                results[inner] = actions[inner]()

        minio.proxy.fault = interpose
        outer = "publish" if inner == "purge" else "purge"
        results[outer] = actions[outer]()
        minio.proxy.fault, registry = (lambda _: None), Registry(location, cache_bytes=0)
        if inner not in results:
            assert step > 4
            break
        kept = [] if results["publish"] in results["purge"] else [results["publish"]]
        assert [version.version for version in registry.history("a")] == kept and 1 in results["purge"]
        assert_same([rows(registry, f"a@{number}") for number in kept], [again] * len(kept))
        keys = minio.keys()
        assert sum(key.startswith(f"{step}/blobs/") for key in keys) == len(kept)
