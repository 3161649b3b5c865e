"""A small API: a limit for each address, free and pro plans, a login lockout and a token budget.

export TIDEGATE_STORE=redis://127.0.0.1 PROMETHEUS_MULTIPROC_DIR=$(mktemp -d)
uvicorn api:app --workers 4
curl -i -H 'X-API-Key: free-key' 127.0.0.1:8000/items/1
"""

import os
import secrets
from dataclasses import dataclass
from typing import Annotated

from fastapi import Body, Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import PlainTextResponse
from tidegate import Limiter, prometheus
from tidegate.asgi import RateLimitMiddleware
from tidegate.fastapi import RateLimit

STORE = os.environ.get("TIDEGATE_STORE", "redis://127.0.0.1")

addresses = Limiter("1200/minute", name="address", store=STORE)
plans = {
    "free": Limiter("20/day", name="plan-free", store=STORE),
    "pro": Limiter("100/second; 100,000/day", name="plan-pro", store=STORE),
}
# A guess too many matters here, so each attempt asks Redis, and is refused if Redis is down.
logins = Limiter("5/15 minutes", name="login", store=STORE, mode="strict", timeout=2)
tokens = Limiter("10,000/day", name="tokens", store=STORE)
prometheus.watch(addresses, *plans.values(), logins, tokens)


@dataclass(frozen=True)
class Customer:
    name: str
    plan: str


CUSTOMERS = {"free-key": Customer("fern", "free"), "pro-key": Customer("acme", "pro")}
PASSWORDS = {"fern": "correct horse"}


def customer(request: Request) -> Customer:
    """Limits are keyed on who the caller proved to be. A made-up key gets no allowance."""
    if found := CUSTOMERS.get(request.headers.get("x-api-key", "")):
        return found
    raise HTTPException(401, "Unknown API key.")


def most_tokens(request: Request) -> int:
    """The query has not been validated yet when a cost is asked for."""
    asked = request.query_params.get("max_tokens", "")
    if not (asked.isdecimal() and len(asked) < 10):
        raise HTTPException(422, "max_tokens must be a whole number.")
    return int(asked)


by_plan = RateLimit(lambda r: plans[customer(r).plan], key=lambda r: customer(r).name)
lockout = RateLimit(logins, key=lambda r: r.path_params["user"])
budget = RateLimit(tokens, key=lambda r: customer(r).name, cost=most_tokens)

app = FastAPI()
app.add_middleware(RateLimitMiddleware, limiter=addresses, exempt=["/health", "/metrics"])


@app.get("/health")
async def health() -> dict[str, int]:
    return {"worker": os.getpid()}


@app.get("/metrics")
def metrics() -> Response:
    return PlainTextResponse(prometheus.render())


@app.get("/items/{item}", dependencies=[Depends(by_plan)])
async def read_item(item: int) -> dict[str, int]:
    return {"item": item}


@app.post("/login/{user}", dependencies=[Depends(lockout)])
async def log_in(user: str, password: Annotated[str, Body(embed=True)]) -> dict[str, str]:
    if user not in PASSWORDS or not secrets.compare_digest(
        password.encode(), PASSWORDS[user].encode()
    ):
        raise HTTPException(401, "Wrong user or password.")
    await logins.areset(user)
    return {"user": user}


@app.get("/complete", dependencies=[Depends(budget)])
async def complete(
    request: Request, prompt: str, max_tokens: Annotated[int, Query()]
) -> dict[str, str]:
    words = prompt.split()[:max_tokens]
    # The most that it could cost was taken in advance. What was not used goes back.
    tokens.refund(customer(request).name, max_tokens - len(words))
    return {"text": " ".join(reversed(words))}
