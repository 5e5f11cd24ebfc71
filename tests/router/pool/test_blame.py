"""Pods are ejected, and requests barred, only on evidence."""

import asyncio
import contextlib

import aiohttp
import pytest

from tests.conversations import Conversation
from tests.harness import (
    COMPLETIONS,
    TOKEN,
    Faulty,
    answering,
    hanging,
    open_stream,
    rig,
    until,
    words,
    writing,
)

CREATED = b'event: response.created\ndata: {"response":{"id":"resp_1"}}\n\n'
APIS = {
    COMPLETIONS: {"prompt": "poison"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "poison" + words(5000, 0)}]},
    "/v1/messages": {"messages": [{"role": "user", "content": "poison"}]},
    "/v1/responses": {"input": "poison"},
    "/v1/embeddings": {"input": "poison"},
}
# Pods that die without a word may be the start of a wave, so the first refusals invite a retry.
REFUSALS = {"error": {422}, "drop": {503, 422}}


def fragile(last_act, opening=None, delay=0.0, others=None):
    """A pod that dies under any body with "poison" in it."""

    async def fault(request, handler):
        if b"poison" not in await request.read():
            return await (others(request, handler) if others else handler(request))
        response = opening and await open_stream(request, opening)
        await asyncio.sleep(delay)
        pod.fault = pod.faults["/health"] = answering(503)
        pod.dead.set()
        if response is not None and last_act == "error":
            await response.write(b'data: {"error": {"code": 500}}\n\n')
            return response
        return await (answering(500) if last_act == "error" else writing(b""))(request, handler)

    pod = Faulty(fault)
    pod.dead = asyncio.Event()
    return pod


async def status_of(sending):
    with contextlib.suppress(aiohttp.ClientPayloadError):
        return (await sending).status


@pytest.mark.parametrize("last_act", ["error", "drop"])
@pytest.mark.parametrize(
    ("path", "opening"), [*((path, None) for path in APIS), ("/v1/responses", CREATED), (COMPLETIONS, TOKEN)]
)
async def test_a_request_that_crashes_pods_takes_two_however_often_it_is_sent(path, opening, last_act):
    async with rig([fragile(last_act, opening, 0.02) for _ in range(6)]) as router:
        assert await router.statuses(8) == {200}
        statuses = [await status_of(router.post(path, **APIS[path], stream=True)) for _ in range(6)]
        assert set(statuses[2:]) <= REFUSALS[last_act]
        assert await router.metric("requests_total", outcome="quarantined") >= 4
        assert await router.metric("ready_pods") == 4
        assert await router.statuses(8) == {200}


async def test_copies_of_a_suspect_share_one_pod():
    async with rig([fragile("drop", TOKEN, 0.2) for _ in range(8)]) as router:
        for copies in (1, 6, 6):
            await asyncio.gather(
                *(status_of(router.ask(prompt="poison", stream=True)) for _ in range(copies))
            )
        assert await router.metric("ready_pods") == 6


@pytest.mark.parametrize("last_act", ["error", "drop"])
async def test_bystanders_of_a_crash_are_not_barred(last_act):
    def make():
        async def until_death(request, handler):
            await asyncio.wait(
                map(asyncio.create_task, (pod.dead.wait(), over.wait())), return_when="FIRST_COMPLETED"
            )
            return await (writing(b"")(request, handler) if pod.dead.is_set() else handler(request))

        pod = fragile(last_act, delay=0.05, others=until_death)
        return pod

    over = asyncio.Event()
    async with rig([make() for _ in range(4)]) as router:
        bystanders = asyncio.gather(*(router.ask() for _ in range(40)))
        await router.shows("pod_requests_in_flight", 40)
        await asyncio.sleep(0.7)
        assert {(await router.ask(prompt="poison")).status for _ in range(3)} <= REFUSALS[last_act]
        await until(lambda: status_of(router.ask(prompt="poison")), lambda status: status == 422)
        over.set()
        assert {reply.status for reply in await bystanders} == {200}
        assert await router.metric("ready_pods") == 2


@pytest.mark.parametrize("count", [1, 60])
async def test_restarts_alone_bar_nothing(count):
    over = asyncio.Event()

    async def slow(request, handler):
        await over.wait()
        return await handler(request)

    async with rig([Faulty(slow) for _ in range(4)]) as router:
        prompts, alive = [words(50, number) for number in range(count)], list(router.pods)
        sending = asyncio.gather(*(router.ask(prompt=prompt) for prompt in prompts))
        for pause in (0.2, 1.5):
            await router.shows("pod_requests_in_flight", count)
            await asyncio.sleep(pause)
            busiest = max(alive, key=lambda pod: len(pod.received))
            alive.remove(busiest)
            await busiest.stop()
            await router.shows("ready_pods", len(alive))
        over.set()
        assert {reply.status for reply in await sending} == {200}
        assert {(await router.ask(prompt=prompt)).status for prompt in prompts} == {200}


async def test_pods_that_kubernetes_removes_bar_nothing_however_quickly_they_die():
    async with rig([Faulty(hanging) for _ in range(4)], discovered=4) as router:
        sending, alive = asyncio.create_task(router.ask()), list(router.pods)
        for last in (False, True):
            (home,) = await until(lambda: [pod for pod in alive if pod.received])
            alive.remove(home)
            await router.discover(alive)
            for pod in alive if last else ():
                pod.fault = None
            await home.stop()
        assert (await sending).status == 200


async def test_fetches_of_two_stored_responses_are_two_requests():
    def dying():
        async def fault(request, handler):
            if "doomed" not in request.path:
                return await handler(request)
            pod.faults["/health"] = answering(503)
            for each in router.pods:
                each.fault = None
            return await answering(500)(request, handler)

        pod = Faulty()
        pod.dying = fault
        return pod

    async with rig([dying() for _ in range(4)]) as router:
        for name in ("doomed_1", "doomed_2"):
            for pod in router.pods:
                pod.fault = pod.dying
            assert (await router.http.get(f"{router.url}/v1/responses/{name}")).status == 404
        assert await router.metric("ready_pods") == 2
        assert (await router.http.get(f"{router.url}/v1/responses/another")).status == 404


@pytest.mark.parametrize(
    "failure",
    [
        answering(500),
        answering(503),
        writing(b""),
        lambda request, _: open_stream(request, TOKEN, b"event: error\n\n"),
    ],
    ids=["500", "503", "drop", "late error"],
)
@pytest.mark.parametrize("varied", [False, True])
async def test_requests_that_every_pod_fails_eject_nobody_and_move_nobody(failure, varied):
    async def picky(request, handler):
        return await (failure(request, handler) if b"cursed" in await request.read() else handler(request))

    async with rig([Faulty(picky) for _ in range(8)]) as router:
        conversations = [Conversation(seed) for seed in range(8)]
        await router.ask(prompt="cursed")
        await asyncio.sleep(1.1)
        for turn in range(3):
            for number, conversation in enumerate(conversations):
                for again in range(3):
                    await router.ask(prompt="cursed" + words(50, (turn, number, again)) * varied)
                await conversation.turn(router.http, router.url)
        assert await router.metric("pod_ejections_total") == 0
        assert all(len(set(conversation.pods)) == 1 for conversation in conversations)


async def test_one_clients_failures_leave_the_others_their_retries(monkeypatch):
    monkeypatch.setattr("router.request.retries._RETRY_RESERVE", 4)
    async with rig([Faulty(answering(500)), Faulty(answering(500))]) as router:
        for _ in range(10):
            await router.http.post(
                router.url + COMPLETIONS, json={}, headers={"Authorization": "Bearer noisy"}
            )
        router.pods[1].fault = None
        assert await router.statuses(6) == {200}


async def test_a_pod_that_breaks_every_stream_is_ejected_though_nothing_can_be_retried():
    async def breaks(request, handler):
        await open_stream(request, TOKEN)
        return await writing(b"")(request, handler)

    async with rig([Faulty(breaks), Faulty(), Faulty()]) as router:
        statuses = [await status_of(router.ask(stream=True)) for _ in range(40)]
        assert statuses.count(None) < 9
        assert (
            await router.metric("pod_ejections_total")
            == await router.metric("pod_ejections_total", endpoint=router.name_of(0))
            > 0
        )


async def test_ejection_never_empties_the_pool():
    async with rig([Faulty(answering(500)), Faulty()], discovered=2) as router:
        await until(lambda: router.ask(), lambda _: len(router.pods[0].received) > 1)
        await router.shows("pod_ejected", 1)
        router.pods[0].fault = None
        await router.pods[1].stop()
        assert await router.statuses(3) == {200}
