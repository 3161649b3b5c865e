"""The transports, under the real clients, against the example's provider on loopback."""

import asyncio
import contextlib
import gc
import socket
import time
from datetime import timedelta

import aiohttp
import anthropic
import httpx
import httpx2
import openai
import pytest
import requests
import tidegate
from provider import KINDS, Provider
from servers import PATIENCE, free_port, until
from tidegate import Pacer

MESSAGES = [{"role": "user", "content": "word " * 8}]
CHAT = {"model": "any", "messages": MESSAGES, "max_tokens": 900}
PATH = "/v1/chat/completions"
# With this the provider counts 10 tokens of prompt and 40 of answer.
SHORT = {"X-Answer": "40"}


@pytest.fixture
def provider():
    with Provider("token bucket", 60, requests=1000, tokens=100_000) as provider:
        yield provider


@pytest.fixture
def pacer():
    return Pacer({"requests": "1000/second", "tokens": "1/day burst 1000"}, in_flight=1)


def assert_charged(pacer, tokens):
    """And that no call is in flight."""
    pacer.acquire(tokens=1000 - tokens, timeout=5).cancel()
    with pytest.raises((TimeoutError, ValueError)):
        pacer.acquire(tokens=1001 - tokens, timeout=0.01)


APIS = {
    "chat": ("OpenAI", lambda it: it.chat.completions, CHAT),
    "responses": (
        "OpenAI",
        lambda it: it.responses,
        {"model": "any", "input": "word " * 8, "max_output_tokens": 900},
    ),
    "messages": ("Anthropic", lambda it: it.messages, CHAT),
}


def creator(api, provider, pacer, is_async=False, **options):
    name, resource, request = APIS[api]
    package, path = (openai, "/v1") if name == "OpenAI" else (anthropic, "")
    prefix = "Async" * is_async
    transport = getattr(tidegate.httpx, f"{prefix}PacedTransport")(pacer, **options)
    client = getattr(package, prefix + name)(
        api_key="sk-test",
        base_url=provider.url + path,
        http_client=getattr(httpx2, f"{prefix}Client")(transport=transport),
        default_headers=SHORT,
        timeout=PATIENCE,
    )
    return lambda **more: resource(client).create(**request, **more)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("api", APIS)
def test_tokens_are_estimated_and_then_settled(provider, pacer, api, is_async, stream):
    create = creator(api, provider, pacer, is_async)

    async def main():
        answer = await create(stream=stream)
        return [event async for event in answer] if stream else answer.usage

    if is_async:
        assert asyncio.run(main())
    else:
        assert list(create(stream=True)) if stream else create().usage
    assert_charged(pacer, 50)


@pytest.mark.parametrize("ending", ["close", "forget"])
@pytest.mark.parametrize("api", ["chat", "messages"])
def test_a_stream_is_not_delayed_and_one_that_is_abandoned_frees_its_place(
    provider, pacer, api, ending
):
    provider.may_end_streams.clear()
    stream = creator(api, provider, pacer)(stream=True)
    next(iter(stream))
    with pytest.raises(TimeoutError):
        pacer.acquire(timeout=timedelta(milliseconds=10))
    if ending == "close":
        stream.close()
    del stream
    gc.collect()
    assert_charged(pacer, 914)


def test_the_clients_retry_waits_out_a_429_which_costs_no_tokens(pacer):
    with Provider("sliding log", 0.9, tokens=1000) as provider:
        create = creator("chat", provider, pacer)
        provider.spend = lambda costs: (provider.refused > 0, {})
        started = time.monotonic()
        assert create().usage and provider.refused == 1 and time.monotonic() - started >= 1
    assert_charged(pacer, 50)


@pytest.mark.parametrize("kind", KINDS)
def test_a_provider_that_someone_else_has_nearly_used_up_refuses_nothing(kind):
    until(lambda: time.time() % 86400 < 86400 - 30, "a day that will outlast the test")
    pacer = Pacer({"tokens": "10,000/day burst 10,000"})
    with Provider(kind, 86400, tokens=10_000) as provider:
        provider.spend({"tokens": 8000})
        client = httpx2.Client(transport=tidegate.httpx.PacedTransport(pacer, timeout=0.05))
        with client, pytest.raises(TimeoutError):
            for _ in range(10):
                client.post(provider.url + PATH, json=CHAT, timeout=PATIENCE)
        assert provider.served and not provider.refused


def by_httpx(library):
    def post(pacer, url, body, **options):
        with library.Client(transport=tidegate.httpx.PacedTransport(pacer, **options)) as client:
            return client.post(url, json=body, headers=SHORT, timeout=PATIENCE)

    return post


def by_async_httpx(pacer, url, body, **options):
    async def main():
        transport = tidegate.httpx.AsyncPacedTransport(pacer, **options)
        async with httpx.AsyncClient(transport=transport) as client:
            return await client.post(url, json=body, headers=SHORT, timeout=PATIENCE)

    return asyncio.run(main())


def by_requests(pacer, url, body, **options):
    with requests.Session() as session:
        session.trust_env = False
        session.mount("http://", tidegate.requests.PacedAdapter(pacer, **options))
        return session.post(url, json=body, headers=SHORT, timeout=PATIENCE)


def by_aiohttp(pacer, url, body, **options):
    async def main():
        middlewares = [tidegate.aiohttp.paced(pacer, **options)]
        async with (
            aiohttp.ClientSession(middlewares=middlewares) as session,
            session.post(url, json=body, headers=SHORT) as response,
        ):
            assert (
                [line async for line in response.content]
                if body.get("stream")
                else await response.json()
            )
            return response

    return asyncio.run(main())


clients = pytest.mark.parametrize(
    "post",
    [by_httpx(httpx), by_httpx(httpx2), by_async_httpx, by_requests, by_aiohttp],
    ids=["httpx", "httpx2", "async_httpx", "requests", "aiohttp"],
)


@clients
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_each_client_settles_and_frees_its_place(provider, pacer, post, stream):
    _kept = post(pacer, provider.url + PATH, {**CHAT, "stream": stream})
    assert_charged(pacer, 50)


@clients
def test_a_call_that_cannot_connect_is_not_charged_and_one_that_was_sent_is(pacer, post):
    with pytest.raises((OSError, httpx.HTTPError, httpx2.HTTPError)):
        post(pacer, f"http://127.0.0.1:{free_port()}{PATH}", CHAT)
    assert_charged(pacer, 0)
    with Provider("token bucket", 60) as provider:
        provider.spend = None
        with pytest.raises((OSError, httpx.HTTPError, httpx2.HTTPError, aiohttp.ClientError)):
            post(pacer, provider.url + PATH, CHAT)
    assert_charged(pacer, 914)


@clients
def test_key_and_cost_are_functions_of_the_request(provider, post):
    pacer = Pacer({"requests": "1/day burst 10", "images": "1/day"})
    options = {"key": lambda request: request.method, "timeout": 0}
    post(pacer, provider.url + PATH, CHAT, cost=lambda _: 9, **options)
    post(pacer, provider.url + PATH, CHAT, cost=lambda _: {"images": 1}, **options)
    with pytest.raises(TimeoutError):
        post(pacer, provider.url + PATH, CHAT, **options)
    assert pacer.acquire("GET", images=1, timeout=0) and len(provider.served) == 2


def test_a_call_that_is_cancelled_while_it_connects_is_not_charged(pacer):
    async def main(port):
        async with httpx2.AsyncClient(
            transport=tidegate.httpx.AsyncPacedTransport(pacer), timeout=PATIENCE
        ) as client:
            call = asyncio.create_task(client.post(f"https://127.0.0.1:{port}{PATH}", json=CHAT))
            connection, _ = await asyncio.to_thread(silent.accept)
            # anyio can lose a cancellation that comes as TCP connects, so wait for TLS to begin.
            assert await asyncio.to_thread(connection.recv, 1)
            call.cancel()
            with connection, contextlib.suppress(asyncio.CancelledError):
                await call

    with socket.create_server(("127.0.0.1", 0)) as silent:
        asyncio.run(main(silent.getsockname()[1]))
    assert_charged(pacer, 0)
