"""Unit tests of api.py. They need no Redis and never sleep: `pytest test_api.py`.

FastAPI's test client needs the package httpx2.
"""

import importlib
import sys
from datetime import timedelta

import pytest
from fastapi.testclient import TestClient

FREE, PRO = {"X-API-Key": "free-key"}, {"X-API-Key": "pro-key"}


@pytest.fixture
def client(sandbox, tmp_path, monkeypatch):
    """`sandbox` comes with the tidegate package, and gives each test fresh counts."""
    monkeypatch.setenv("API_DATABASE", str(tmp_path / "api.db"))
    monkeypatch.delitem(sys.modules, "api", raising=False)
    with TestClient(importlib.import_module("api").app) as client:
        yield client


def served(client, headers, requests):
    return sum(client.get("/models", headers=headers).status_code == 200 for _ in range(requests))


def use_the_free_plan(client, sandbox, requests):
    for _ in range(requests // 20):
        assert served(client, FREE, 20) == 20
        sandbox.advance(60)


def test_the_free_plan_has_a_daily_quota_and_the_pro_plan_has_none(client, sandbox):
    assert served(client, FREE, 25) == 20
    sandbox.advance(60)
    use_the_free_plan(client, sandbox, 80)
    assert client.get("/models", headers=FREE).headers["Retry-After"] == str(86400 - 300)
    assert served(client, PRO, 120) == 120
    today = client.get("/usage", headers=PRO).json()["requests_a_day"]
    assert (today["used"], today["limit"]) == (120, None)
    sandbox.advance(timedelta(days=1))
    assert served(client, FREE, 1) == 1


def test_the_warning_starts_at_80_percent_and_goes_on_in_an_outage(client, sandbox):
    use_the_free_plan(client, sandbox, 60)
    assert served(client, FREE, 18) == 18
    assert "X-Quota-Warning" not in client.get("/models", headers=FREE).headers
    assert client.get("/models", headers=FREE).headers["X-Quota-Warning"] == "80 of 100/day"
    sandbox.advance(60)
    sandbox.outage = True
    assert client.get("/models", headers=FREE).headers["X-Quota-Warning"] == "81 of 100/day"
    assert client.get("/usage", headers=FREE).status_code == 503
    assert client.get("/complete?prompt=a&max_tokens=1", headers=FREE).status_code == 503


def test_each_lockout_is_longer_than_the_last(client, sandbox):
    def log_in(password):
        return client.post("/login/fern", json={"password": password})

    def guess_until_locked():
        while (answer := log_in("guess")).status_code == 401:
            pass
        return int(answer.headers["Retry-After"])

    for seconds in (60, 600, 3600, 3600):
        assert guess_until_locked() == seconds
        assert log_in("correct horse").status_code == 429
        sandbox.advance(seconds)
    assert log_in("correct horse").status_code == 200
    assert guess_until_locked() == 60
