"""A Flask application with a limit on every request, and a tighter one on a view.

TIDEGATE_STORE=redis://127.0.0.1 gunicorn flask_app:app --workers 2
"""

import os

from flask import Flask
from tidegate import Limiter
from tidegate.flask import rate_limit
from tidegate.wsgi import RateLimitMiddleware

STORE = os.environ["TIDEGATE_STORE"]

app = Flask(__name__)
app.wsgi_app = RateLimitMiddleware(app.wsgi_app, Limiter("600/minute", name="site", store=STORE))


@app.get("/")
@rate_limit(Limiter("5/minute", name="flask-example", store=STORE))
def hello():
    return "hello\n"


@app.get("/health")
def health():
    return {"ok": True}
