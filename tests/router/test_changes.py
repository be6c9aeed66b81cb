"""Weights and adapters change under running streams, and outlast the loss of any process."""

import asyncio
import shutil

import pytest

from specdec import Engine
from specdec.api.reply import join
from specdec.errors import ConfigError, UnavailableError, UnknownModelError
from specdec.ingress.service import Service
from tests.checkpoints.test_lora import save_adapter
from tests.replies import content
from tests.router.cluster import request, solo
from tests.tiny_models import save_checkpoint


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("trained"), seed=1)


@pytest.fixture(scope="module")
def adapters(verifier, tmp_path_factory):
    modules = {"first": ["q_proj", "down_proj"], "second": ["v_proj", "up_proj"]}
    return {
        name: save_adapter(verifier, tmp_path_factory.mktemp(name), target_modules=each)
        for name, each in modules.items()
    }


@pytest.fixture(scope="module")
def expected(verifier, trained, drafter, adapters):
    """What a fresh start replies, by its weights, and by the adapter that it serves as `tuned`."""

    def replies(weights, adapter):
        with Engine(weights, drafter, device="cpu", name="tiny", adapters={"tuned": adapters[adapter]}) as engine:
            return solo(engine, 2), solo(engine, 2, model="tuned")

    found = {}
    found["old"], found["old", "first"] = replies(verifier, "first")
    _, found["old", "second"] = replies(verifier, "second")
    found["new"], found["new", "first"] = replies(trained, "first")
    return found


async def ask(cluster, service=None, **fields):
    replies = await asyncio.gather(*(cluster.generate(request(index, **fields), service) for index in range(2)))
    return list(map(content, replies))


async def begin(cluster, **fields):
    """Streams that have a token each. Awaiting the result gives their replies."""
    streams = [cluster.stream(request(index, **fields)) for index in range(2)]
    firsts = await asyncio.gather(*map(anext, streams))

    async def finish(first, stream):
        return content(join([first, *[chunk async for chunk in stream]]))

    return asyncio.gather(*map(finish, firsts, streams))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def test_streams_end_on_the_old_weights_even_if_they_fail_over_and_later_ones_wait(cluster, trained, expected):
    cluster.add(verifiers=3, drafters=1)

    async def run():
        async with cluster.serving() as service:
            running = await begin(cluster)
            update = asyncio.create_task(service.update_weights(None, trained))
            await until(lambda: cluster.router.models["tiny"].placement._held is not None)
            next(worker for worker in cluster.verifiers if worker.admitted).fault = MemoryError()
            return await asyncio.gather(running, ask(cluster), update), await cluster.metric("moved_sequences_total")

    (old, new, fingerprint), num_moved = asyncio.run(run())
    assert (old, new, fingerprint) == (expected["old"], expected["new"], expected["new"][0].system_fingerprint)
    assert num_moved > 0


@pytest.mark.parametrize(
    ("method", "victims", "weights"),
    [("stage_weights", 1, "old"), ("swap_weights", 1, "new"), ("swap_weights", 2, "old")],
)
def test_verifiers_die_half_way(cluster, trained, expected, method, victims, weights):
    cluster.add(verifiers=2, drafters=1)
    for worker in cluster.verifiers[:victims]:
        worker.dies_in = method

    async def run():
        async with cluster.serving() as service:
            [outcome] = await asyncio.gather(service.update_weights(None, trained), return_exceptions=True)
            assert isinstance(outcome, UnavailableError) == (weights == "old")
            cluster.add(verifiers=victims)
            await cluster.until("verifiers", 2)
            return await ask(cluster) + await ask(cluster)

    assert asyncio.run(run()) == 2 * expected[weights]


def test_a_new_router_ingress_and_verifier_have_the_weights_and_the_adapters(cluster, trained, adapters, expected):
    cluster.add(verifiers=1, drafters=1)

    async def run():
        async with cluster.serving() as service:
            await service.load_adapter(None, "tuned", adapters["first"])
            await service.update_weights(None, trained)
        cluster.verifiers.clear()
        cluster.add(verifiers=1)
        async with cluster.serving() as service:
            assert [model["id"] for model in service.list_models()] == ["tiny", "tuned"]
            return await ask(cluster), await ask(cluster, model="tuned")

    assert asyncio.run(run()) == (expected["new"], expected["new", "first"])


def test_a_verifier_serves_no_files_that_have_changed_since(cluster, verifier, trained, adapters, expected, tmp_path):
    cluster.add(verifiers=1, drafters=1)
    weights = str(shutil.copytree(trained, tmp_path / "weights"))
    adapter = str(shutil.copytree(adapters["first"], tmp_path / "adapter"))

    async def run():
        async with cluster.serving() as service:
            await service.update_weights(None, weights)
            await service.load_adapter(None, "tuned", adapter)
            running = await begin(cluster)
            shutil.copytree(verifier, weights, dirs_exist_ok=True)
            shutil.copytree(adapters["second"], adapter, dirs_exist_ok=True)
            cluster.add(verifiers=1)
            await cluster.until("verifiers", 2)
            assert await running == await ask(cluster) == expected["new"]

            cluster.verifiers[0].fault = MemoryError()
            with pytest.raises(UnavailableError, match="no verifier"):
                await cluster.generate(request(0))
            with pytest.raises(UnavailableError):
                service.check_ready()
            await service.update_weights(None, weights)
            assert await ask(cluster) == expected["old"]
            with pytest.raises(UnavailableError, match="no verifier can load"):
                await cluster.generate(request(0, model="tuned"))
            await service.load_adapter(None, "tuned", adapter)
            assert await ask(cluster, model="tuned") == expected["old", "second"]

    asyncio.run(run())


@pytest.mark.parametrize("loss", [None, "the router", "the verifier"])
def test_streams_end_on_an_adapter_that_has_lost_its_name(cluster, adapters, expected, loss):
    cluster.add(verifiers=1, drafters=1)

    def num_held():
        return len(cluster.verifiers[-1].worker.runner.decoder.adapters)

    async def run():
        async with cluster.serving() as service:
            other = Service(cluster.config, cluster.connect)
            await other.start()
            await service.load_adapter(None, "tuned", adapters["first"])
            on_the_first = await begin(cluster, model="tuned")
            fingerprint = await other.load_adapter(None, "tuned", adapters["second"])
            assert fingerprint == expected["old", "second"][0].system_fingerprint
            on_the_second = await begin(cluster, model="tuned")
            await other.unload_adapter(None, "tuned")
            assert not on_the_first.done()
            if loss == "the router":
                cluster.router.stop()
            elif loss:
                cluster.verifiers[0].fault = MemoryError()
                cluster.add(verifiers=1)
            with pytest.raises(UnknownModelError, match=r"only tiny$"):
                await cluster.generate(request(0, model="tuned"), other)
            replies = await on_the_first, await on_the_second
            await until(lambda: num_held() == 0)
            other.stop()
            return replies

    assert asyncio.run(run()) == (expected["old", "first"], expected["old", "second"])


def test_an_adapter_that_one_verifier_cannot_load_is_served_by_none(cluster, adapters, tmp_path):
    cluster.add(verifiers=2, drafters=1)
    cluster.verifiers[0].dies_in = "add_adapter"

    async def run():
        async with cluster.serving() as service:
            with pytest.raises(UnavailableError, match="nothing has changed"):
                await service.load_adapter(None, "tuned", adapters["first"])
            with pytest.raises(ConfigError, match=r"adapter_config\.json"):
                await service.load_adapter(None, "tuned", str(tmp_path))
            assert len(service.list_models()) == 1
            await until(lambda: not cluster.verifiers[1].worker.runner.decoder.adapters)

    asyncio.run(run())
