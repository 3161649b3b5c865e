"""`fastapi_server.py VARIANT PORT REDIS_URL` serves one route with one uvicorn worker."""

import sys

import slowapi
import uvicorn
from fastapi import FastAPI
from slowapi.middleware import SlowAPIASGIMiddleware
from slowapi.util import get_remote_address
from tidegate import Limiter
from tidegate.asgi import RateLimitMiddleware

# Never reached, so every request is checked, charged and served.
RATE = "60000000/minute"

variant, port, redis = sys.argv[1:]
app = FastAPI()


@app.get("/")
async def root():
    return {"ok": True}


if variant in ("tidegate", "tidegate-quiet"):
    limiter = Limiter(RATE, name="fastapi", store=redis)
    headers = "x-ratelimit" if variant == "tidegate" else "none"
    app.add_middleware(RateLimitMiddleware, limiter=limiter, headers=headers)
elif variant in ("slowapi-memory", "slowapi-redis"):
    app.state.limiter = slowapi.Limiter(
        get_remote_address,
        default_limits=[RATE],
        headers_enabled=True,
        storage_uri=redis if variant == "slowapi-redis" else "memory://",
    )
    # The faster of slowapi's two middlewares.
    app.add_middleware(SlowAPIASGIMiddleware)
elif variant != "bare":
    sys.exit(f"unknown variant {variant}")

uvicorn.run(app, port=int(port), loop="uvloop", http="httptools", log_level="warning")
