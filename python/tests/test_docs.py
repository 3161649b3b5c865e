"""Every Python block of the README and the manual runs in a new interpreter, and does its job.

`redis://127.0.0.1` stands for the test's Redis, and a gossip fleet is moved to loopback.
"""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from servers import free_port

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^ *```python\n(.*?)^ *```", re.MULTILINE | re.DOTALL)

BEFORE = {
    "openai.OpenAI(": f"""
        import os
        sys.path.append({str(ROOT / "examples/python/pacer")!r})
        from provider import Provider
        provider = Provider("token bucket", 60)
        os.environ.update(OPENAI_API_KEY="sk-test", OPENAI_BASE_URL=provider.url)
    """,
    "ticket.observe(": 'send = lambda: (429, {"Retry-After": "600"})',
    "Admin(": """
        import tidegate
        other = tidegate.Limiter("100/366 days", name="api", store="redis://127.0.0.1")
        other.charge("tenant-7", 20)
        other.flush(60)
    """,
    "tidegate.drf": """
        import django.conf
        apps = ["django.contrib.auth", "django.contrib.contenttypes"]
        django.conf.settings.configure(INSTALLED_APPS=apps)
        django.setup()
    """,
}
"""What a block that contains the text needs to have happened."""

ASGI = """
    import asyncio
    def get(path, method="GET"):
        sent = []
        async def send(message):
            sent.append(message)
        scope = {"type": "http", "method": method, "path": path, "query_string": b"", "headers": []}
        asyncio.run(app({**scope, "client": ("192.0.2.1", 1)}, None, send))
        return sent[0]["status"], dict(sent[0]["headers"]).get(b"x-ratelimit-limit")
"""

AFTER = {
    "openai.OpenAI(": "assert answer.usage.output_tokens == 200",
    "ticket.observe(": """
        import pytest
        pytest.raises(TimeoutError, pacer.acquire, timeout=0.3)
    """,
    'limiter.allow("203.0.113.7")': """
        limiter.flush(60)
        assert printed.getvalue().startswith("serve the request")
        assert limiter.peek("203.0.113.7", 0).remaining == 99
    """,
    "with_limit(limit).aacquire": """
        import asyncio
        assert printed.getvalue() == "stream the answer\\n"
        assert asyncio.run(export("acme", 1)) and not asyncio.run(export("acme", 0))
    """,
    "cost=20": "assert decision.remaining == 80",
    "gossip://": 'assert sum(limiter.allow("k") for _ in range(101)) == 100',
    "outgoing.wait_async": """
        assert printed.getvalue() == "exported\\n" and quota.check("acme").remaining == 998
    """,
    "Admin(": """assert printed.getvalue() == "api [80]\\n" """,
    "RateLimit(limiter)": ASGI
    + """
    assert [get("/search") for _ in range(6)] == [(200, b"5")] * 5 + [(429, b"5")]
    """,
    "GET /reports": ASGI
    + """
    assert [get("/reports/1") for _ in range(6)] == [(404, b"5")] * 5 + [(429, b"5")]
    assert [get("/health")[1], get("/other")[1]] == [None, b"600"]
    """,
    "Route(failures": ASGI
    + """
    from fastapi import Response
    statuses = [200] * 30 + [401] * 20
    answers = iter(statuses)
    app.post("/login")(lambda: Response(status_code=next(answers)))
    assert [get("/login", "POST")[0] for _ in range(51)] == [*statuses, 429]
    """,
    "RateLimit(exports)": ASGI
    + """
    assert [get("/export") for _ in range(6)] == [(200, b"5")] * 5 + [(429, b"5")]
    assert [get("/health")[1], get("/static/a.css")[1], get("/other")[1]] == [None, None, b"600"]
    """,
    "PUT, DELETE /items": ASGI
    + """
    assert [get(path)[1] for path in ("/items/7", "/static/a", "/other")] == [b"100", None, b"600"]
    """,
    "GET /search": ASGI
    + """
    assert [get("/search") for _ in range(11)] == [(200, b"10")] * 10 + [(429, b"10")]
    assert [get("/health"), get("/products/7")] == [(200, None), (200, b"100")]
    """,
    "Route(api, in_flight=streams)": ASGI
    + """
    held = [streams.acquire("192.0.2.1") for _ in range(2)]
    assert [get("/chat")[0], get("/other")[0]] == [429, 404]
    """,
    "by_plan": ASGI
    + """
    from types import SimpleNamespace
    from fastapi import Depends, FastAPI, Request
    def log_in(request: Request, plan: str):
        request.state.customer = SimpleNamespace(plan=plan, id=7)
    app = FastAPI(dependencies=[Depends(by_plan)])
    app.get("/{plan}", dependencies=[Depends(log_in)])(lambda: None)
    assert [get("/free"), get("/pro")] == [(200, b"100"), (200, b"50")]
    """,
    "by_customer": ASGI
    + """
    from types import SimpleNamespace
    from fastapi import Depends, FastAPI, Request
    def log_in(request: Request, limit: int):
        request.state.customer = SimpleNamespace(rate=f"{limit}/minute", id=7)
    app = FastAPI(dependencies=[Depends(by_customer)])
    app.get("/{limit}", dependencies=[Depends(log_in)])(lambda: None)
    assert [get("/1"), get("/1"), get("/900")] == [(200, b"1"), (429, b"1"), (200, b"900")]
    """,
    "tidegate.django": """
        from types import SimpleNamespace as Object
        from django.conf import settings
        settings.configure()
        answers = [export(Object(META={}, user=Object(pk=pk))) for pk in [1] * 6 + [2]]
        assert [answer.status_code for answer in answers] == [200] * 5 + [429, 200]
    """,
    "tidegate.drf": """
        from types import SimpleNamespace as Object
        from rest_framework.test import APIRequestFactory, force_authenticate
        def status(pk):
            force_authenticate(request := APIRequestFactory().get("/"), Object(pk=pk))
            return Export.as_view()(request).status_code
        assert [status(pk) for pk in [1] * 6 + [2]] == [200] * 5 + [429, 200]
    """,
    "http.client_key": """
        assert (key, response.headers["X-RateLimit-Remaining"]) == ("203.0.113.7", "99")
    """,
    "prometheus.watch": """
        assert limiter.allow("a") and limiter.allow("b")
        assert re.search(rb'tidegate_keys{.*limiter="api".*} 2', prometheus.render())
    """,
    "def admit": 'assert sum(admit("a", "/search").allowed for _ in range(11)) == 10',
    "def complete": """
        assert complete("acme", 500, lambda: ("text", 120)) == "text"
        assert 0 < tokens_left("acme") <= 999_880
    """,
    "def call_partner": """
        import asyncio
        answers = [(429, {"Retry-After": "Fri, 31 Dec 1999 23:59:59 GMT"}), (200, {})]
        assert asyncio.run(call_partner(lambda: asyncio.sleep(0, answers.pop(0)))) == 200
    """,
    "def serve": """
        assert sum(serve("acme", "free", 17).allowed for _ in range(61)) == 60
        assert serve("acme", "pro", 17).limit == 900 and not is_nearly_used("acme", "free", 17)
        api.charge("acme", 400)
        assert is_nearly_used("acme", "free", 17)
    """,
    "def log_in": """
        expected = ["wrong password"] * 5 + ["locked"]
        assert [log_in("ada", lambda: False) for _ in range(6)] == expected
    """,
}
"""What must hold after a block that contains the text. Any other block asserts for itself."""

# No window ends in mid-test on a clock that stands still, and no load makes Redis seem down.
PRELUDE = """
import io, re, sys, tidegate
sys.stdout = printed = io.StringIO()

def steady(rate, **options):
    return tidegate.Limiter(rate, **{"clock": tidegate.ManualClock(), "timeout": 60, **options})
"""


def blocks():
    for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/**/*.md"))]:
        text = page.read_text(encoding="utf-8")
        for block in BLOCK.finditer(text):
            line = text.count("\n", 0, block.start(1))
            yield pytest.param(textwrap.dedent(block[1]), id=f"{page.name}:{line}")


def with_redis(source, url):
    return re.sub(r"redis://127\.0\.0\.1(:6379)?", url, source)


def on_loopback(source):
    fleet = f"gossip://127.0.0.1:{free_port()}?peers=127.0.0.1&"
    return re.sub(r"gossip://[^?]*\?peers=[^&]*&", fleet, source)


def steps(table, source):
    return [textwrap.dedent(step) for text, step in table.items() if text in source]


def test_every_step_belongs_to_a_block():
    sources = [block.values[0] for block in blocks()]
    assert [text for text in BEFORE | AFTER if not any(text in each for each in sources)] == []


@pytest.mark.parametrize("source", list(blocks()))
def test_block(source, start_redis, tmp_path):
    checks = steps(AFTER, source)
    assert checks or "\nassert " in source, "give the block an assertion, here or in AFTER"
    source = re.sub(r"\b(tidegate\.)?Limiter\(", "steady(", source)
    source = re.sub(r"(Pacer\(.*)(store=)", r"\1timeout=60, \2", source)
    script = on_loopback("\n".join([PRELUDE, *steps(BEFORE, source), source, *checks]))
    hosts = set(re.findall(r"(?:redis[\w+]*|gossip)://(?:[^@\s\"']*@)?([^:/?\s\"']*)", script))
    assert hosts <= {"127.0.0.1"}, "a block can reach only loopback"
    redis = start_redis()
    (tmp_path / "example.py").write_text(with_redis(script, redis.url), encoding="utf-8")
    env = {**os.environ, "TIDEGATE_SECRET": "a secret that is long enough for a fleet"}
    subprocess.run([sys.executable, "example.py"], cwd=tmp_path, env=env, check=True)
    if "redis://" in source:
        kind = "permits" if "InFlight(" in source and "steady(" not in source else "[bfs]"
        kind = "!pacer-1" if "Pacer(" in source else kind
        assert redis.client.keys(f"tidegate:*:{kind}:*"), "no count reached Redis"
