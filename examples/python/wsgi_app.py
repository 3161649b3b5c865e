"""A bare WSGI application with a limit for each address.

TIDEGATE_STORE=redis://127.0.0.1 gunicorn wsgi_app:app --workers 2
"""

import os

from tidegate import Limiter
from tidegate.wsgi import RateLimitMiddleware


def hello(environ, start_response):
    start_response("200 OK", [("Content-Type", "text/plain")])
    return [b"hello\n"]


limiter = Limiter("5/minute", name="wsgi-example", store=os.environ["TIDEGATE_STORE"])
app = RateLimitMiddleware(hello, limiter=limiter, exempt="/health")
