"""A bare ASGI application with a limit for each address.

TIDEGATE_STORE=redis://127.0.0.1 uvicorn asgi_app:app --workers 2
"""

import os

from tidegate import Limiter
from tidegate.asgi import RateLimitMiddleware


async def hello(scope, receive, send):
    if scope["type"] == "http":
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b"hello\n"})


limiter = Limiter("5/minute", name="asgi-example", store=os.environ["TIDEGATE_STORE"])
app = RateLimitMiddleware(hello, limiter=limiter, exempt="/health")
