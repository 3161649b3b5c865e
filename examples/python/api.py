"""A paid language-model API: plans, token quotas, streams, warnings and login lockouts.

export TIDEGATE_STORE=redis://127.0.0.1 PROMETHEUS_MULTIPROC_DIR=$(mktemp -d)
uvicorn api:app --workers 4
curl -iN -H 'X-API-Key: free-key' '127.0.0.1:8000/complete?prompt=a+b+c&max_tokens=100'
curl -H 'X-API-Key: free-key' 127.0.0.1:8000/usage
sqlite3 api.db "UPDATE customers SET plan = 'pro' WHERE name = 'fern'"

It needs FastAPI 0.118, which ends a dependency after a streamed response and not before.
test_api.py has its unit tests.
"""

import asyncio
import contextlib
import os
import secrets
import sqlite3
from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, Any

from fastapi import Body, Depends, FastAPI, Header, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse, StreamingResponse
from tidegate import Decision, InFlight, Limiter, StoreError, http, prometheus
from tidegate.asgi import RateLimitMiddleware
from tidegate.fastapi import RateLimit

STORE = os.environ.get("TIDEGATE_STORE", "redis://127.0.0.1")
DATABASE = os.environ.get("API_DATABASE", "api.db")
LOCKOUTS = [timedelta(minutes=1), timedelta(minutes=10), timedelta(hours=1)]
WARN_AT = 0.8

# A plan has no limit where it has NULL.
# A customer's own figure, where there is one, was negotiated and replaces the plan's.
SCHEMA = """
CREATE TABLE IF NOT EXISTS plans (
    name TEXT PRIMARY KEY, requests_a_minute INTEGER, requests_a_day INTEGER,
    tokens_a_minute INTEGER, tokens_a_month INTEGER, streams INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS customers (
    name TEXT PRIMARY KEY, api_key TEXT UNIQUE NOT NULL, plan TEXT NOT NULL REFERENCES plans,
    billing_day INTEGER NOT NULL CHECK (billing_day BETWEEN 1 AND 31),
    requests_a_minute INTEGER, tokens_a_minute INTEGER, tokens_a_month INTEGER, streams INTEGER);
INSERT OR IGNORE INTO plans VALUES
    ('free', 20, 100, 10000, 100000, 2), ('pro', 900, NULL, 500000, 50000000, 20),
    ('bulk', NULL, NULL, NULL, 900000000, 50);
INSERT OR IGNORE INTO customers (name, api_key, plan, billing_day) VALUES
    ('fern', 'free-key', 'free', 1), ('acme', 'pro-key', 'pro', 17);
"""
CUSTOMER = """
SELECT c.name, c.billing_day, coalesce(c.streams, p.streams),
    coalesce(c.requests_a_minute, p.requests_a_minute), p.requests_a_day,
    coalesce(c.tokens_a_minute, p.tokens_a_minute), coalesce(c.tokens_a_month, p.tokens_a_month)
FROM customers c JOIN plans p ON p.name = c.plan WHERE c.api_key = ?
"""
# A real service keeps only hashes of these, and of its API keys.
PASSWORDS = {"fern": "correct horse"}

with contextlib.closing(sqlite3.connect(DATABASE, timeout=60)) as first_connection:
    first_connection.executescript(SCHEMA)

addresses = Limiter("1200/minute", name="address", store=STORE)
# These rates only name the windows. Each request brings its customer's limits. Both are billed
# quotas, so both are leased. While Redis is down, requests are still served and tokens are not.
billed: dict[str, Any] = {"store": STORE, "mode": "leased", "timeout": 2}
requests = Limiter("unlimited/minute; unlimited/day", name="requests", on_outage="local", **billed)
tokens = Limiter("unlimited/minute; unlimited/month", name="tokens", **billed)
streams = InFlight(2, name="streams", store=STORE, timeout=2)
# Five guesses, and then one a minute. A guess too many matters, so each asks Redis.
logins = Limiter(
    "1/minute burst 5", name="login", store=STORE, mode="strict", timeout=2, ban=LOCKOUTS
)
prometheus.watch(addresses, requests, tokens, logins)


@dataclass(frozen=True)
class Customer:
    name: str
    requests: Limiter
    tokens: Limiter
    streams: InFlight


def authenticate(request: Request, x_api_key: Annotated[str, Header()] = "") -> Customer:
    """The table is read on each request, so a change to it applies at once in every worker."""
    with contextlib.closing(sqlite3.connect(DATABASE)) as connection:
        row = connection.execute(CUSTOMER, (x_api_key,)).fetchone()
    if row is None:
        raise HTTPException(401, "Unknown API key.")
    name, billing_day, most_streams, *limits = row
    calls_a_minute, calls_a_day, tokens_a_minute, tokens_a_month = (
        "unlimited" if limit is None else limit for limit in limits
    )
    request.state.customer = customer = Customer(
        name,
        requests.with_rate(f"{calls_a_minute}/minute; {calls_a_day}/day"),
        tokens.with_rate(
            f"{tokens_a_minute}/minute; {tokens_a_month}/month from day {billing_day}"
        ),
        streams.with_limit(most_streams),
    )
    return customer


Caller = Annotated[Customer, Depends(authenticate)]
by_plan = RateLimit(lambda r: r.state.customer.requests, key=lambda r: r.state.customer.name)
PLAN = [Depends(authenticate), Depends(by_plan)]


def warning(customer: Customer) -> dict[str, str]:
    """`known_usage` asks nobody, so this costs a microsecond and works in an outage too."""
    limiters = customer.requests, customer.tokens
    quotas = [limiter.known_usage(customer.name)[-1] for limiter in limiters]
    nearly_used = [
        f"{quota.used} of {quota.rate}"
        for quota in quotas
        if quota.rate.limit is not None and quota.used >= WARN_AT * quota.rate.limit
    ]
    return {"X-Quota-Warning": ", ".join(nearly_used)} if nearly_used else {}


def refusal(limiter: Limiter, decision: Decision) -> HTTPException:
    response = http.response(limiter, decision)
    return HTTPException(response.status, response.message, response.headers)


async def hold_stream(customer: Caller) -> AsyncIterator[None]:
    """The permit is held until the response ends or the client goes."""
    async with customer.streams.aacquire(customer.name) as permit:
        if not permit:
            raise HTTPException(429, f"At most {permit.limit} streams.", {"Retry-After": "1"})
        yield


@dataclass
class Completion:
    prompt: list[str]
    max_tokens: int
    tokens_used: int = 0

    async def generate(self) -> AsyncIterator[str]:
        """Stands for the model: it says the prompt backwards, and a word is a token."""
        self.tokens_used = len(self.prompt)
        for word in self.prompt[::-1][: self.max_tokens]:
            await asyncio.sleep(0.05)
            self.tokens_used += 1
            yield f"{word}\n"


async def pay_for_completion(
    customer: Caller, prompt: str, max_tokens: Annotated[int, Query(ge=1)]
) -> AsyncIterator[Completion]:
    """Reserves the most that the call can use, and settles to what it did use."""
    completion = Completion(prompt.split(), max_tokens)
    most = len(completion.prompt) + max_tokens
    reservation = await customer.tokens.areserve(customer.name, most)
    if not reservation:
        raise refusal(customer.tokens, reservation.decision)
    try:
        yield completion
    finally:
        reservation.settle(completion.tokens_used)


app = FastAPI()
app.add_middleware(RateLimitMiddleware, limiter=addresses, exempt=["/health", "/metrics"])


@app.exception_handler(StoreError)
async def store_is_down(_request: Request, _error: StoreError) -> Response:
    return JSONResponse({"detail": "Try again soon."}, 503, {"Retry-After": "1"})


@app.get("/health")
async def health() -> dict[str, int]:
    return {"worker": os.getpid()}


@app.get("/metrics")
def metrics() -> Response:
    return PlainTextResponse(prometheus.render())


@app.get("/models", dependencies=PLAN)
async def models(customer: Caller, response: Response) -> list[str]:
    response.headers.update(warning(customer))
    return ["backwards"]


@app.get("/complete", dependencies=[*PLAN, Depends(hold_stream)])
async def complete(
    customer: Caller, completion: Annotated[Completion, Depends(pay_for_completion)]
) -> Response:
    words = completion.generate()
    return StreamingResponse(words, media_type="text/plain", headers=warning(customer))


@app.get("/usage")
async def usage(customer: Caller) -> dict[str, dict[str, Any]]:
    of_requests, of_tokens = await asyncio.gather(
        customer.requests.ausage(customer.name), customer.tokens.ausage(customer.name)
    )
    names = ["requests_a_minute", "requests_a_day", "tokens_a_minute", "tokens_a_month"]
    return {
        name: {
            "limit": status.rate.limit,
            "used": status.used,
            "remaining": status.remaining,
            "reset_after": status.reset_after,
        }
        for name, status in zip(names, of_requests + of_tokens, strict=True)
    }


@app.post("/login/{user}")
async def log_in(user: str, password: Annotated[str, Body(embed=True)]) -> dict[str, str]:
    # The attempt is charged first, so that guesses sent in parallel cannot all get in ahead.
    attempt = await logins.acheck(user)
    if not attempt:
        raise refusal(logins, attempt)
    if user in PASSWORDS and secrets.compare_digest(
        password.encode(errors="replace"), PASSWORDS[user].encode()
    ):
        # This also makes the next lockout the shortest again.
        await logins.areset(user)
        return {"user": user}
    raise HTTPException(401, "Wrong user or password.")
