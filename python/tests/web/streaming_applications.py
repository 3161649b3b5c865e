"""Applications that stream behind a limit on requests in flight, for a real server to run.

`/endless` streams until its client goes, `/brief` ends by itself, and `/fail` raises.
"""

import itertools
import os
import time

import anyio
from tidegate import InFlight, Limiter, ManualClock, asgi, wsgi

TICK = 0.01


def options(header):
    streams = InFlight(2, name=os.environ["NAME"], store=os.environ["STORE"], timeout=60)
    return {
        "limiter": Limiter("100/day", store="memory://", clock=ManualClock()),
        "key": lambda request: header(request, "x-user"),
        "in_flight": lambda request: streams.with_limit(int(header(request, "x-limit") or 2)),
        "exempt": "/health",
    }


def asgi_header(scope, name):
    return dict(scope["headers"]).get(name.encode())


def chunks(path):
    if path == "/fail":
        raise ZeroDivisionError
    return itertools.repeat(b"chunk\n", *([] if path == "/endless" else [2]))


def starlette_app():
    from starlette.applications import Starlette
    from starlette.responses import PlainTextResponse, StreamingResponse
    from starlette.routing import Route, WebSocketRoute

    async def slowly(source):
        for chunk in source:
            yield chunk
            await anyio.sleep(TICK)

    async def stream(request):
        return StreamingResponse(slowly(chunks(request.url.path)))

    async def socket(websocket):
        await websocket.accept()
        await websocket.receive()

    routes = [Route("/", lambda _: PlainTextResponse("ok")), Route("/{path}", stream)]
    app = Starlette(routes=[*routes, WebSocketRoute("/", socket)])
    app.add_middleware(asgi.RateLimitMiddleware, **options(asgi_header))
    return app


def deaf_asgi_app():
    """It never calls `receive`, so it streams on after its client has gone."""

    async def app(scope, receive, send):
        if scope["type"] == "lifespan":
            raise NotImplementedError
        source = chunks(scope["path"])
        await send({"type": "http.response.start", "status": 200})
        for chunk in source:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await anyio.sleep(TICK)
        await send({"type": "http.response.body"})

    return asgi.RateLimitMiddleware(app, **options(asgi_header))


def flask_app():
    from flask import Flask

    def slowly(source):
        for chunk in source:
            yield chunk
            time.sleep(TICK)

    def header(environ, name):
        return environ.get(f"HTTP_{name.upper().replace('-', '_')}")

    app = Flask(__name__)
    app.add_url_rule("/", "plain", lambda: "ok")
    app.add_url_rule("/<path>", "stream", lambda path: slowly(chunks(f"/{path}")))
    app.wsgi_app = wsgi.RateLimitMiddleware(app.wsgi_app, **options(header))
    return app
