"""Paths that a router and a file server read differently, over real files."""

import asyncio

import flask
import pytest
import werkzeug.test
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles
from test_setup import call, limiter
from tidegate import InFlight, asgi, wsgi


def asgi_status(app, path):
    async def receive():
        await asyncio.Event().wait()

    return call(lambda scope, _, send: app(scope, receive, send), path)[0]


def wsgi_status(app, path):
    environ = werkzeug.test.create_environ(environ_base={"REMOTE_ADDR": "192.0.2.1"})
    return int(werkzeug.test.run_wsgi_app(app, environ | {"PATH_INFO": path}, True)[1][:3])


def starlette_files(folder, **options):
    files = Starlette(routes=[Mount("/static", StaticFiles(directory=folder))])
    app = asgi.RateLimitMiddleware(files, **options)
    return lambda path: asgi_status(app, path)


def flask_files(folder, **options):
    files = flask.Flask(__name__, static_folder=folder, static_url_path="/static")
    app = wsgi.RateLimitMiddleware(files, **options)
    return lambda path: wsgi_status(app, path)


def django_files(folder, **options):
    import test_django_places  # noqa: F401 (It configures Django for this process.)
    from django.core.handlers.wsgi import WSGIHandler
    from django.test import override_settings
    from django.urls import re_path
    from django.views.static import serve

    app = wsgi.RateLimitMiddleware(WSGIHandler(), **options)

    class Urls:
        urlpatterns = (re_path("^static/(?P<path>.*)$", serve, {"document_root": folder}),)

    return override_settings(ROOT_URLCONF=Urls)(lambda path: wsgi_status(app, path))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "public/big").mkdir(parents=True)
    for name in ("big/a", "small"):
        (tmp_path / "public" / name).write_text("contents")
    return tmp_path / "public"


@pytest.mark.parametrize("files", [starlette_files, flask_files, django_files])
def test_no_spelling_reaches_a_file_past_its_limit(files, folder):
    spellings = ["/static/x/../big/a", "/static/./big/a", "/static/big/x/../a"]
    # Flask refuses a path that leaves its folder.
    if files is not flask_files:
        spellings += ["/static/../public/big/a", f"/static/{'../' * 40}{folder}/big/a"]
    for path in spellings:
        for others in ({}, {"/static/*": None}, {"/static/*": limiter("9/hour")}):
            get = files(folder, routes={"/static/big/*": limiter("2/hour"), **others})
            assert [get(path) for _ in range(3)] == [200, 200, 429], path


@pytest.mark.parametrize("files", [starlette_files, flask_files])
def test_a_looser_route_is_no_way_to_a_file_with_a_tighter_one(files, folder):
    get = files(folder, limiter=limiter("2/hour"), routes={"/static/big/*": limiter("9/hour")})
    assert [get("/static/big/../small") for _ in range(3)] == [200, 200, 429]


@pytest.mark.parametrize("files", [starlette_files, flask_files])
def test_two_readings_take_one_charge_and_one_permit(files, folder):
    api, permits = limiter("3/hour"), InFlight(1, store="memory://")
    get = files(folder, limiter=api, routes={"/static/big/*": api}, in_flight=permits)
    assert [get("/static/x/../big/a") for _ in range(4)] == [200, 200, 200, 429]


def test_the_headers_show_the_tighter_reading_and_each_is_refunded():
    tight, loose = limiter("2/hour"), limiter("9/hour")

    async def choose(_scope):
        return tight

    routes = {"/a/*": loose, "/b/*": choose}
    app = asgi.RateLimitMiddleware(PlainTextResponse("ok"), routes=routes)
    assert dict(call(app, "/a/../b/1")[1])[b"x-ratelimit-limit"] == b"2"
    free = asgi.RateLimitMiddleware(PlainTextResponse("ok"), routes=routes, refund_if=bool)
    call(free, "/a/../b/1")
    assert [it.peek("192.0.2.1", 0).remaining for it in (tight, loose)] == [1, 8]
