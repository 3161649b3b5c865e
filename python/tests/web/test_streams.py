"""A permit is held for as long as a response streams, on real servers."""

import asyncio
import contextlib
import socket
from pathlib import Path

import pytest
from servers import PATIENCE, WebServer, until
from starlette.responses import PlainTextResponse
from test_setup import call, limiter
from tidegate import InFlight, asgi, fastapi, wsgi
from websockets.sync.client import connect

UVICORN = (
    "uvicorn",
    "--fd",
    "{fd}",
    "--lifespan=off",
    "--timeout-graceful-shutdown=1",
    "--factory",
)
GUNICORN = ("gunicorn", "--bind", "fd://{fd}", "--threads=4")
HYPERCORN = ("hypercorn", "--bind", "fd://{fd}", "--worker-class=trio", "--graceful-timeout=1")
SERVERS = {
    "trio": (*HYPERCORN, "streaming_applications:starlette_app()"),
    "deaf-trio": (*HYPERCORN, "streaming_applications:deaf_asgi_app()"),
    "gevent": (*GUNICORN[:3], "--worker-class=gevent", "streaming_applications:flask_app()"),
    "starlette": (*UVICORN, "streaming_applications:starlette_app"),
    "deaf": (*UVICORN, "streaming_applications:deaf_asgi_app"),
    "flask": (*GUNICORN, "streaming_applications:flask_app()"),
}


@pytest.fixture(
    scope="module",
    params=[
        *("starlette", "deaf", "flask", "deaf-trio"),
        *(f"{name} on Redis" for name in ("starlette", "flask", "trio", "gevent")),
    ],
)
def server(request, tmp_path_factory, redis_server):
    name = request.param.split()[0]
    store = redis_server.url if "Redis" in request.param else "memory://"
    env = {"PYTHONPATH": str(Path(__file__).parent), "STORE": store, "NAME": f"{name}-streams"}
    server = WebServer(tmp_path_factory.mktemp("streams"), *SERVERS[name], env=env)
    yield server
    server.stop()


@contextlib.contextmanager
def listening(server, user):
    """A client that leaves in the middle of a stream."""
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as client:
        client.sendall(f"GET /endless HTTP/1.1\r\nHost: a\r\nX-User: {user}\r\n\r\n".encode())
        with client.makefile("rb") as lines:
            assert next(lines).startswith(b"HTTP/1.1 200")
            assert b"chunk\n" in lines
            yield


def test_a_permit_is_held_until_the_client_leaves_and_a_refusal_costs_no_rate(server):
    ada = {"X-User": "ada"}
    with listening(server, "ada"):
        with listening(server, "ada"):
            status, headers, body = server.get("/", ada)
            assert (status, headers.get_all("Retry-After")) == (429, ["1"])
            assert body.startswith(b"Too many requests. The limit `") and b"2 at once" in body
            others = [("/health", ada), ("/", {"X-User": "bo"}), ("/", ada | {"X-Limit": "3"})]
            assert [server.get(*request)[0] for request in others] == [200] * 3
        until(lambda: server.get("/", ada)[0] == 200, "the permit to be free")
        assert server.get("/", ada)[1]["X-RateLimit-Remaining"] == "95"


def test_a_permit_is_free_by_the_time_the_client_has_the_whole_response(server):
    alone = {"X-User": "cy", "X-Limit": "1"}
    assert [server.get(path, alone)[0] for path in ["/", "/brief"] * 5] == [200] * 10
    assert server.get("/brief", alone)[2] == b"chunk\nchunk\n"
    assert [server.get(path, alone)[0] for path in ("/fail", "/")] == [500, 200]


@pytest.mark.parametrize("server", ["starlette"], indirect=True)
def test_a_websocket_holds_its_permit(server):
    alone = {"X-User": "di", "X-Limit": "1"}
    url = f"ws://127.0.0.1:{server.port}/"
    with connect(url, additional_headers=alone, proxy=None, open_timeout=PATIENCE):
        assert server.get("/", alone)[0] == 429
    until(lambda: server.get("/", alone)[0] == 200, "the permit to be free")


def test_an_application_that_reads_while_it_streams_gets_every_message_in_order():
    streams = InFlight(1, store="memory://")
    sent = [{"type": "http.request", "body": b"%d" % n, "more_body": n < 9} for n in range(10)]
    sent.append({"type": "http.disconnect"})
    queue, got = list(sent), []

    async def receive():
        await asyncio.sleep(0)
        return queue.pop(0)

    async def echo(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        for _ in range(20):
            await asyncio.sleep(0)
        assert len(queue) > 7 and not streams.acquire("unknown")
        got.extend([await receive() for _ in sent])
        assert streams.acquire("unknown")

    app = asgi.RateLimitMiddleware(echo, streams)
    asyncio.run(app({"type": "http", "path": "/"}, receive, lambda _: asyncio.sleep(0)))
    assert got == sent


def test_a_route_can_have_permits_alone_or_with_a_rate():
    closed = InFlight(0, store="memory://")
    routes = {"/a": closed, "/b": asgi.Route(limiter(), in_flight=closed)}
    refusal = lambda _, decision: PlainTextResponse("", 402 + decision.limit)  # noqa: E731
    app = asgi.RateLimitMiddleware(
        PlainTextResponse("ok"), limiter(), routes=routes, refusal=refusal
    )
    assert [call(app, path)[0] for path in ("/a", "/b", "/b", "/c")] == [402, 402, 402, 200]


def test_a_store_that_is_down_is_a_503_if_told_to_deny(start_redis):
    redis = start_redis()
    redis.stop()
    streams = InFlight(1, name="down", store=redis.url, on_outage="deny")
    status, headers = call(asgi.RateLimitMiddleware(None, in_flight=streams))
    assert status == 503 and (b"retry-after", b"1") in headers


def test_a_bad_in_flight_is_an_error_at_set_up():
    for middleware in (asgi.RateLimitMiddleware, wsgi.RateLimitMiddleware):
        with pytest.raises(ValueError, match="1 in flight has no store"):
            middleware(None, limiter(), in_flight=InFlight(1))
        with pytest.raises(TypeError, match=r"tidegate\.InFlight.*not int"):
            middleware(None, limiter(), in_flight=2)
    with pytest.raises(TypeError, match="only the ASGI and WSGI middleware"):
        fastapi.RateLimit(InFlight(1, store="memory://"))


def test_a_refused_permit_names_its_limit():
    closed, names = InFlight(0, name="streams", store="memory://"), []

    def refusal(_, decision):
        names.append(decision.name)
        return PlainTextResponse("")

    app = asgi.RateLimitMiddleware(PlainTextResponse("ok"), closed, refusal=refusal)
    assert (call(app)[0], names) == (429, ["streams"])
