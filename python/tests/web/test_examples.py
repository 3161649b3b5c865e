"""The programs in examples/python, on real servers with several workers and a real Redis."""

import http.client
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from servers import PATIENCE, until

EXAMPLES = str(Path(__file__).parents[3] / "examples" / "python")
UVICORN = ("uvicorn", "--fd", "{fd}", "--timeout-worker-healthcheck", str(PATIENCE))
GUNICORN = ("gunicorn", "--bind", "fd://{fd}")
FREE, PRO = {"X-API-Key": "free-key"}, {"X-API-Key": "pro-key"}


@pytest.mark.parametrize(
    ("command", "module"),
    [
        (UVICORN, "asgi_app"),
        (GUNICORN, "wsgi_app"),
        ((*GUNICORN, "--preload"), "flask_app"),
        (GUNICORN, "django_app"),
    ],
)
def test_a_small_example_limits_its_route_and_not_its_health(serve, redis_server, command, module):
    env = {"PYTHONPATH": EXAMPLES, "TIDEGATE_STORE": redis_server.url}
    server = serve(*command, "--workers", "2", f"{module}:app", env=env)
    status, headers, body = server.get("/")
    assert (status, headers.get_all("X-RateLimit-Remaining"), body) == (200, ["4"], b"hello\n")
    # Two workers that counted alone would admit nine more.
    assert 429 in [server.get("/")[0] for _ in range(9)]
    assert server.get("/health")[0] == 200


def log_in(server, user, password):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)
    body = json.dumps({"password": password})
    connection.request("POST", f"/login/{user}", body, {"Content-Type": "application/json"})
    status = connection.getresponse().status
    connection.close()
    return status


def metric(server, name, **labels):
    families = text_string_to_metric_families(server.get("/metrics")[2].decode())
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def test_the_whole_api_under_four_workers(serve, start_redis, tmp_path):
    redis = start_redis()
    (tmp_path / "metrics").mkdir()
    env = {
        "PYTHONPATH": EXAMPLES,
        "TIDEGATE_STORE": redis.url,
        "PROMETHEUS_MULTIPROC_DIR": str(tmp_path / "metrics"),
    }
    server = serve(*UVICORN, "--workers", "4", "api:app", env=env)
    until(lambda: server.log().count("Application startup complete") == 4, "four workers")
    until(lambda: metric(server, "tidegate_nodes", limiter="login") == 4, "four nodes")
    # Every window in the example ends on a quarter of an hour.
    until(lambda: time.time() % 900 < 900 - 30, "a window that will outlast the test")

    with ThreadPoolExecutor(20) as clients:
        guesses = list(clients.map(lambda n: log_in(server, "moss", f"guess {n}"), range(20)))
        free = list(clients.map(lambda n: server.get(f"/items/{n}", FREE)[0], range(100)))
    assert guesses.count(401) <= 5 and set(guesses) <= {401, 429, 503} and 429 in guesses
    assert 20 <= free.count(200) < 80 and set(free) == {200, 429}
    assert {server.get(f"/items/{n}", PRO)[0] for n in range(30)} == {200}
    assert server.get("/items/1", {"X-API-Key": "made-up"})[0] == 401

    for _ in range(2):
        assert [log_in(server, "fern", "wrong") for _ in range(4)] == [401] * 4
        assert log_in(server, "fern", "correct horse") == 200

    assert server.get("/complete?prompt=a&max_tokens=10001", PRO)[0] == 429
    assert server.get("/complete?prompt=a+b+c&max_tokens=6000", PRO)[0] == 200
    until(lambda: redis.count("tokens") == 3, "the unused tokens to go back")

    refused = {"name": "tidegate_http_refused_total", "limiter": "plan-free"}
    assert {metric(server, **refused) for _ in range(8)} == {free.count(429)}

    with redis.frozen():
        assert log_in(server, "fern", "correct horse") == 503
        assert {server.get(f"/items/{n}", PRO)[0] for n in range(30)} == {200}
        until(lambda: metric(server, "tidegate_connected", limiter="address") == 0, "the outage")
        assert server.get("/items/1", PRO)[0] == 200
    until(lambda: metric(server, "tidegate_connected", limiter="address") == 1, "the recovery")
    until(lambda: log_in(server, "fern", "correct horse") == 200, "logins to resume")


def test_a_strict_route_on_a_frozen_redis_holds_up_no_other(serve, start_redis, tmp_path):
    redis = start_redis()
    (tmp_path / "app.py").write_text(f"""
from fastapi import Depends, FastAPI
from tidegate import Limiter
from tidegate.fastapi import RateLimit

strict = Limiter("5/day", name="strict", store="{redis.url}", mode="strict", timeout=120)
app, arrived = FastAPI(), []
app.get("/strict", dependencies=[Depends(RateLimit(strict, key=arrived.append))])(lambda: "ok")
app.get("/arrived")(lambda: len(arrived))
""")
    server = serve(*UVICORN, "app:app")
    assert server.get("/strict")[0] == 200
    with ThreadPoolExecutor() as client, redis.frozen():
        waiting = client.submit(server.get, "/strict")
        # The check starts as its key function returns, so this answer comes from behind it.
        until(lambda: server.get("/arrived")[2] == b"2", "the other route to answer")
    assert waiting.result()[0] in (200, 503)
