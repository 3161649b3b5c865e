"""A trivial route in each framework: bare, behind Tidegate and behind its peers.

Every limiter has Redis and a key function, which reads `X-User`. No limit is ever reached, so each
request is checked, charged and served.
"""

import contextlib
import os
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tidegate import Limiter, asgi, wsgi

RATE = "1000000/second"
PATH = "/items/7"
USERS = 1000

OPEN = contextlib.ExitStack()
"""The limiters that this process has made."""


def redis_url() -> str:
    return os.environ["BENCH_REDIS"]


def limiter(name: str) -> Limiter:
    return OPEN.enter_context(Limiter("60000000/minute", name=name, store=redis_url()))


def fifty_routes(name: str) -> dict[str, Any]:
    others = limiter(f"{name}-others")
    shapes = ["GET /a{}", "POST /b{}/{{id}}", "/c{}/*", "/items/{{id}}/d{}"]
    routes = {shape.format(number): others for shape in shapes for number in range(12)}
    return {
        "limiter": others,
        "routes": routes | {"/static/*": None, "GET /items/{id}": limiter(name)},
    }


def user_of_scope(scope: Any) -> bytes | None:
    for name, value in scope["headers"]:
        if name == b"x-user":
            return value
    return None


def fastapi_app(kind: str, name: str) -> Any:
    import slowapi
    from fastapi import Depends, FastAPI, Request, Response
    from slowapi.middleware import SlowAPIASGIMiddleware
    from tidegate.fastapi import RateLimit

    async def item():
        return {"ok": True}

    async def item_for_slowapi(request: Request, response: Response):
        return {"ok": True}

    async def empty():
        pass

    def user(request):
        return user_of_scope(request.scope)

    def peer(**options):
        options |= {"headers_enabled": True, "storage_uri": redis_url()}
        app.state.limiter = slowapi.Limiter(lambda request: user(request).decode(), **options)
        return app.state.limiter

    app, dependencies = FastAPI(), []
    match kind:
        case "middleware" | "quiet":
            options = {
                "key": user_of_scope,
                "headers": "none" if kind == "quiet" else "x-ratelimit",
            }
            app.add_middleware(asgi.RateLimitMiddleware, **fifty_routes(name), **options)
        case "peer-middleware":
            peer(default_limits=[RATE])
            # The faster of slowapi's two middlewares.
            app.add_middleware(SlowAPIASGIMiddleware)
        case "empty":
            dependencies = [Depends(empty)]
        case "dependency":
            dependencies = [Depends(RateLimit(limiter(name), key=user))]
    route = peer().limit(RATE)(item_for_slowapi) if kind == "peer" else item
    app.get("/items/{id}", dependencies=dependencies)(route)
    return app


def flask_app(kind: str, name: str) -> Any:
    import flask
    import flask_limiter
    from tidegate.flask import rate_limit

    def item(id):
        return {"ok": True}

    def user(environ):
        return environ.get("HTTP_X_USER")

    app = flask.Flask(name)
    match kind:
        case "middleware" | "quiet":
            options = {"key": user, "headers": "none" if kind == "quiet" else "x-ratelimit"}
            app.wsgi_app = wsgi.RateLimitMiddleware(app.wsgi_app, **fifty_routes(name), **options)
        case "decorator":
            item = rate_limit(limiter(name), key=lambda it: it.environ.get("HTTP_X_USER"))(item)
        case "peer":
            options = {"app": app, "headers_enabled": True, "storage_uri": redis_url()}
            # It is kept, since its decorator holds only a weak reference.
            app.peer = flask_limiter.Limiter(lambda: user(flask.request.environ), **options)
            item = app.peer.limit(RATE)(item)
    app.get("/items/<id>")(item)
    return app


def user_of_django(request: Any) -> str | None:
    return request.META.get("HTTP_X_USER")


def set_up_django() -> None:
    import django
    from django.conf import settings

    if not settings.configured:
        cache = {"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": redis_url()}
        drf = {"UNAUTHENTICATED_USER": None, "DEFAULT_AUTHENTICATION_CLASSES": []}
        settings.configure(ROOT_URLCONF=__name__, CACHES={"default": cache}, REST_FRAMEWORK=drf)
        django.setup()


def django_site(view: Any) -> Any:
    """With URLs of its own, so that several can share a process."""
    from django.core.handlers.wsgi import WSGIHandler, WSGIRequest
    from django.urls import path

    urls = types.ModuleType("urls")
    urls.urlpatterns = [path("items/<id>", view)]
    site = WSGIHandler()
    site.request_class = type("Request", (WSGIRequest,), {"urlconf": urls})
    return site


def django_app(kind: str, name: str) -> Any:
    set_up_django()
    from django.http import JsonResponse
    from django_ratelimit.decorators import ratelimit
    from tidegate.django import rate_limit

    def item(request, id):
        return JsonResponse({"ok": True})

    match kind:
        case "decorator":
            item = rate_limit(limiter(name), key=user_of_django)(item)
        case "peer":
            item = ratelimit(key=lambda _, it: user_of_django(it), rate="60000000/m")(item)
    return django_site(item)


def drf_app(kind: str, name: str) -> Any:
    set_up_django()
    from rest_framework.response import Response
    from rest_framework.throttling import SimpleRateThrottle
    from rest_framework.views import APIView
    from tidegate.drf import throttle

    class Item(APIView):
        def get(self, request, id):
            return Response({"ok": True})

    class Peer(SimpleRateThrottle):
        # It keeps the time of each request in the window, so a short one is kindest to it.
        rate = RATE

        def get_cache_key(self, request, view):
            return user_of_django(request)

    throttles = [throttle(limiter(name), key=user_of_django)] if kind == "throttle" else []
    return django_site(Item.as_view(throttle_classes=[Peer] if kind == "peer" else throttles))


@dataclass(frozen=True)
class Variant:
    kind: str
    title: str
    has_headers: bool = True
    target: float | None = None

    @property
    def is_tidegate(self) -> bool:
        return self.title.startswith("Tidegate")


@dataclass(frozen=True)
class Group:
    """The first variant is what the others are compared with."""

    make: Callable[[str, str], Any] | None
    variants: list[Variant]

    @property
    def is_asgi(self) -> bool:
        return self.make is fastapi_app


BARE = Variant("bare", "none", has_headers=False)
MIDDLEWARE = [
    Variant("middleware", "Tidegate's middleware, 50 routes", target=0.95),
    Variant("quiet", "Tidegate's middleware, 50 routes, no headers", has_headers=False),
]
DECORATOR = Variant("decorator", "Tidegate's decorator", target=0.92)
GROUPS = {
    "asgi": Group(
        fastapi_app, [BARE, *MIDDLEWARE, Variant("peer-middleware", "slowapi's middleware")]
    ),
    "fastapi": Group(
        fastapi_app,
        [
            Variant("empty", "an empty dependency", has_headers=False),
            Variant("dependency", "Tidegate's dependency", target=0.92),
            Variant("peer", "slowapi's decorator"),
        ],
    ),
    "flask": Group(flask_app, [BARE, *MIDDLEWARE, DECORATOR, Variant("peer", "Flask-Limiter")]),
    "django": Group(
        django_app, [BARE, DECORATOR, Variant("peer", "django-ratelimit", has_headers=False)]
    ),
    "drf": Group(
        drf_app,
        [
            BARE,
            Variant("throttle", "Tidegate's throttle", target=0.92),
            Variant("peer", "DRF's throttle", has_headers=False),
        ],
    ),
    "axum": Group(
        None,
        [
            BARE,
            Variant("headers", "none, and three constant headers"),
            Variant("around", "Tidegate's `around`", target=0.95),
            Variant("layer", "Tidegate in `Router::layer`", target=0.95),
            Variant("governor", "tower_governor, memory, its two headers"),
            Variant("governor-reset", "tower_governor, memory, the same three headers"),
            Variant("quiet", "Tidegate's `around`, no headers", has_headers=False),
        ],
    ),
}


def application(group: str, kind: str) -> Any:
    return GROUPS[group].make(kind, f"{group}-{kind}")


def from_environment() -> Any:
    return application(*os.environ["BENCH_VARIANT"].split())
