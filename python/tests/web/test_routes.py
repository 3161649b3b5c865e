"""Limits by route, on real servers that are mounted under `/v1`."""

import http.client
import itertools
from pathlib import Path

import flask
import pytest
from fastapi import FastAPI
from servers import PATIENCE, WebServer
from starlette.responses import PlainTextResponse
from test_setup import call, limiter
from tidegate import Limiter, asgi, wsgi

UVICORN = ("uvicorn", "--fd", "{fd}", "--no-proxy-headers", "--root-path", "/v1", "--factory")
GUNICORN = ("gunicorn", "--bind", "fd://{fd}", "--env", "SCRIPT_NAME=/v1")
SERVERS = {
    "fastapi": (*UVICORN, "routed_applications:fastapi_app"),
    "async_django": (*UVICORN, "routed_applications:async_django_app"),
    "flask": (*GUNICORN, "routed_applications:flask_app()"),
    "django": (*GUNICORN, "routed_applications:django_app()"),
}
CLIENTS = itertools.count(1)


@pytest.fixture(scope="module", params=SERVERS)
def server(request, tmp_path_factory):
    env = {"PYTHONPATH": str(Path(__file__).parent)}
    server = WebServer(tmp_path_factory.mktemp("routes"), *SERVERS[request.param], env=env)
    # uvicorn expects a proxy to have taken the prefix off, and gunicorn expects it on.
    server.prefix = "/v1" if "gunicorn" in SERVERS[request.param] else ""
    yield server
    server.stop()
    assert "Traceback" not in server.log(), server.log()


@pytest.fixture
def send(server):
    """Sends requests such as `GET /a` from a new client, and returns their statuses."""
    client = {"X-Forwarded-For": f"192.0.2.{next(CLIENTS)}", "Content-Type": "application/json"}

    def status(request, body, headers):
        method, path = request.split()
        connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)
        connection.request(method, server.prefix + path, body, client | headers)
        with connection.getresponse() as response:
            connection.close()
            return response.status

    return lambda *requests, body=None, **headers: [status(it, body, headers) for it in requests]


def test_no_spelling_of_a_path_slips_past_its_limit(send):
    assert send(*["POST /login"] * 2, body="{}") == [200, 200]
    spellings = ["/login?a", "/login/", "//login", "/%6Cogin", "/login%0A", "/login%2F"]
    assert send(*(f"POST {path}" for path in spellings)) == [429] * len(spellings)
    assert send("GET /login") != [429]
    assert send("HEAD /caf%C3%A9", "GET /caf%c3%a9", "HEAD /caf%C3%A9") == [200, 200, 429]


@pytest.mark.parametrize("server", ["fastapi"], indirect=True)
def test_a_used_up_client_that_sends_cut_off_json_is_refused(send):
    assert send(*["POST /login"] * 4, body='{"name": "a') == [422, 422, 429, 429]


def test_a_route_has_its_own_key_and_cost(send):
    requests = ["GET /items/1", "GET /items/a%252Fb", "GET /items/3"]
    for user in ("ada", "bo"):
        assert send(*requests, **{"X-User": user}) == [200, 200, 429]


def test_routes_with_one_limiter_share_it(send):
    assert send(*["GET /left", "GET /right"] * 2) == [200, 200, 200, 429]


def test_none_exempts_but_not_a_path_that_climbs_out(send):
    assert send(*["GET /static/a.css"] * 5) == [200] * 5
    assert send(*["GET /static/%2E%2E/a"] * 5)[-1] == 429


def test_per_route_counts_each_route_apart_and_unmatched_paths_together(send):
    for prefix, path in itertools.product(["", "/part", "/other"], ["/a?", "/b/"]):
        requests = [f"GET {prefix}{path}{number}" for number in range(4)]
        assert send(*requests, f"HEAD {prefix}{path}9") == [200] * 4 + [429], requests
    missing = ["/x", "/y/z", "/part/x", "/other/x", "/b"]
    assert send(*(f"GET {path}" for path in missing)) == [404] * 4 + [429]


def test_with_no_limiter_only_the_routes_are_checked():
    app = asgi.RateLimitMiddleware(PlainTextResponse("ok"), routes={"/": limiter("0/s")})
    assert [call(app, "/a")[0], call(app, "/v1", root_path="/v1")[0]] == [200, 429]


def test_a_root_path_that_the_application_sets_is_taken_off():
    inner = FastAPI()
    inner.root_path = "/v1"
    inner.get("/login")(lambda: None)
    app = asgi.RateLimitMiddleware(inner, routes={"/login": limiter("2/day")})
    assert [call(app, path)[0] for path in ("/v1/login", "/login", "/v1/login")] == [200, 200, 429]


def test_a_route_takes_the_options_that_it_leaves_out_from_the_middleware():
    shared = limiter("10/day")
    routes = {"/a": shared, "/b": asgi.Route(shared, cost=0), "PUT /c": shared, "/d": shared}
    options = {"key": lambda _: "k", "cost": 2, "methods": "GET", "exempt": "/d"}
    app = asgi.RateLimitMiddleware(PlainTextResponse("ok"), routes=routes, **options)
    requests = [("GET", "/a"), ("GET", "/b"), ("PUT", "/a"), ("PUT", "/c"), ("GET", "/d")]
    for (method, path), left in zip(requests, [8, 8, 8, 6, 6], strict=True):
        call(app, path, method=method)
        assert shared.peek("k", 0).remaining == left


def test_a_block_holds_on_every_route():
    api = limiter("9/day")
    app = asgi.RateLimitMiddleware(PlainTextResponse("ok"), api, per_route=lambda it: it["path"])
    api.block("192.0.2.1", 60)
    assert [call(app, path)[0] for path in ("/a", "/b")] == [429, 429]
    api.reset("192.0.2.1")
    assert call(app, "/a")[0] == 200


def test_a_clients_key_reaches_its_counts_under_per_route():
    api = limiter("2/day")
    app = asgi.RateLimitMiddleware(PlainTextResponse("ok"), api, per_route=lambda it: it["path"])
    assert [call(app, path)[0] for path in ("/a", "/b", "/b", "/b")] == [200, 200, 200, 429]
    [status] = api.usage("192.0.2.1")
    assert (status.route, status.used) == ("/b", 2)
    api.reset("192.0.2.1")
    assert [call(app, "/b")[0] for _ in range(3)] == [200, 200, 429]


def test_a_websocket_handshake_does_not_change_which_route_a_path_is():
    app = flask.Flask(__name__)
    app.get("/export")(lambda: "ok")
    app.wsgi_app = wsgi.RateLimitMiddleware(app.wsgi_app, limiter("1/day"), per_route=True)
    client = app.test_client()
    client.get("/export", headers={"Connection": "Upgrade", "Upgrade": "websocket"})
    assert [client.get("/export").status_code for _ in range(2)] == [200, 429]


def test_per_route_can_be_a_function_and_can_be_one_routes_own():
    route = asgi.Route(limiter("1/day"), per_route=lambda scope: scope["path"][:4])
    app = asgi.RateLimitMiddleware(PlainTextResponse("ok"), routes={"/*": route})
    assert [call(app, path)[0] for path in ("/v1/a", "/v2/a", "/v1/b")] == [200, 200, 429]


@pytest.mark.parametrize("middleware", [asgi.RateLimitMiddleware, wsgi.RateLimitMiddleware])
def test_a_bad_route_is_an_error_at_set_up(middleware):
    for options, cause in [
        ({"routes": {"/a/{x}": None, "/a/{y}/": None}}, "`/a/{y}/` matches the same.*`/a/{x}`"),
        ({"routes": {"/a/<int:id>": None}}, "is not understood"),
        ({"routes": {"/a": "5/minute"}}, r"route '/a'.*tidegate\.Limiter"),
        ({"routes": {"/a": False}}, r"route '/a'.*tidegate\.Limiter"),
        ({"routes": {"/a": Limiter("1/s")}}, "route '/a'.*no store"),
        ({"routes": {("GET", "/a"): None}}, "must be a str"),
        ({"routes": ["/a"]}, "must be a dict"),
        ({"routes": {}}, "limiter must be"),
        ({"limiter": limiter(), "per_route": True}, "give per_route a function"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            middleware(print, **options)
