"""One limiter on both sides of an adapter between ASGI and WSGI."""

import asyncio
import warnings

import a2wsgi
import flask
import pytest
from asgiref.wsgi import WsgiToAsgi
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Mount
from test_readings import wsgi_status
from test_setup import call, limiter
from tidegate import asgi, wsgi
from tidegate.flask import rate_limit

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from starlette.middleware.wsgi import WSGIMiddleware


def status(app, path):
    messages = [{"type": "http.request"}]

    async def receive():
        return messages.pop() if messages else await asyncio.Event().wait()

    scope = {"http_version": "1.1", "server": ("a", 80), "scheme": "http"}
    return call(lambda scope, _, send: app(scope, receive, send), path, **scope)[0]


def flask_app(api, place):
    app = flask.Flask(__name__)
    app.get("/a", endpoint="a")((lambda: "ok") if place == "middleware" else rate_limit(api)(str))
    if place != "decorator":
        app.wsgi_app = wsgi.RateLimitMiddleware(app.wsgi_app, api)
    return app


@pytest.mark.parametrize("place", ["middleware", "decorator", "both"])
@pytest.mark.parametrize("adapter", [WSGIMiddleware, WsgiToAsgi, a2wsgi.WSGIMiddleware])
def test_a_wsgi_application_under_asgi_middleware_is_charged_once(adapter, place):
    api = limiter("10/hour")
    mounted = Starlette(routes=[Mount("/old", adapter(flask_app(api, place)))])
    app = asgi.RateLimitMiddleware(mounted, api)
    assert [status(app, "/old/a") for _ in range(11)] == [200] * 10 + [429]


def test_an_asgi_application_under_wsgi_middleware_is_charged_once():
    api = limiter("10/hour")
    inner = a2wsgi.ASGIMiddleware(asgi.RateLimitMiddleware(PlainTextResponse("ok"), api))

    def with_port(environ, start_response):
        return inner(environ | {"REMOTE_PORT": "1"}, start_response)

    app = wsgi.RateLimitMiddleware(with_port, api)
    assert [wsgi_status(app, "/") for _ in range(11)] == [200] * 10 + [429]


def test_an_admission_pays_for_one_inner_request_and_for_none_after_its_response():
    api = limiter("10/hour")
    inner = flask_app(api, "middleware")

    async def batch(scope, receive, send):
        for _ in range(3):
            wsgi_status(inner, "/a")
        await PlainTextResponse("ok")(scope, receive, send)

    async def background(scope, receive, send):
        await PlainTextResponse("ok")(scope, receive, send)
        wsgi_status(inner, "/a")

    for app, left in [(batch, 7), (background, 5)]:
        call(asgi.RateLimitMiddleware(app, api))
        assert api.peek("192.0.2.1", 0).remaining == left
