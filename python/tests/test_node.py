"""On Redis, a host's processes are one node."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families
from servers import PATIENCE, flood_several_workers, until
from tidegate import Limiter

RATE = "100/366 days"

APP = """
import os
from tidegate import Limiter, prometheus

limiter = Limiter({rate!r}, name="api", store={store!r}, timeout={timeout})
prometheus.watch(limiter)

def wsgi(environ, start_response):
    if environ["PATH_INFO"] == "/metrics":
        start_response("200 OK", [])
        return [prometheus.render()]
    start_response("200 OK" if limiter.allow("k") else "429 Too Many Requests", [])
    return [b"%d" % os.getpid()]
"""

GUNICORN = ["gunicorn", "--bind", "fd://{fd}", "--no-control-socket"]
UVICORN = ["uvicorn", "--fd", "{fd}", "--interface", "wsgi", "--timeout-worker-healthcheck", "60"]


@pytest.fixture
def start(serve, tmp_path):
    """Starts four workers, and waits until so many processes share the node."""

    def with_four_workers(redis, command, processes, timeout=PATIENCE):
        (tmp_path / "app.py").write_text(APP.format(rate=RATE, store=redis.url, timeout=timeout))
        (tmp_path / "metrics").mkdir()
        env = {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path / "metrics")}
        server = serve(*command, "--workers", "4", "app:wsgi", env=env)
        until(lambda: metric(server, "processes") == processes, "every worker to join")
        return server

    return with_four_workers


def metric(server, name):
    families = text_string_to_metric_families(server.get("/metrics")[2].decode())
    return sum(s.value for it in families for s in it.samples if s.name == f"tidegate_{name}")


def flood(server, requests):
    """How many were admitted, and the workers that answered."""
    with ThreadPoolExecutor(16) as clients:
        answers = list(clients.map(lambda _: server.get(), range(requests)))
    return sum(status == 200 for status, _, _ in answers), {int(pid) for _, _, pid in answers}


@pytest.mark.parametrize(
    ("command", "processes"),
    [(GUNICORN, 4), ([*GUNICORN, "--preload"], 5), (UVICORN, 4)],
    ids=["gunicorn", "preload", "uvicorn"],
)
def test_workers_are_one_node_and_exact(start, start_redis, command, processes):
    redis = start_redis()
    server = start(redis, command, processes)
    statuses = flood_several_workers(lambda _: server.get(), 300)
    assert statuses[:300].count(200) == 100 and 200 not in statuses[300:]
    until(lambda: redis.count("api") == 100, "the counts")
    until(lambda: metric(server, "refused_total") == len(statuses) - 100, "each refusal, once")
    # A worker that stalled while it synced stays listed for a while, beside the one that took over.
    until(lambda: metric(server, "nodes") == 1, "one node")


def test_an_outage_is_counted_once_and_outlives_a_worker(start, start_redis):
    redis = start_redis()
    server = start(redis, GUNICORN, 4, timeout=1)
    with redis.frozen():
        admitted, workers = flood(server, 60)
        assert admitted == 60
        # Long enough for every worker to have reported.
        until(lambda: metric(server, "last_sync_age_seconds") > 4, "the outage")
        until(lambda: metric(server, "unsent") == 60, "the host's unsent cost, once")
        os.kill(min(workers), signal.SIGKILL)
        until(lambda: server.log().count("Booting worker") == 5, "a new worker")
        assert flood(server, 100)[0] == 40
    until(lambda: redis.count("api") == 100, "the counts")


def test_a_process_can_be_its_own_node_and_says_why(redis_server, name, monkeypatch):
    options = {"name": name, "store": redis_server.url, "timeout": PATIENCE}
    with Limiter(RATE, **options) as first, Limiter(RATE, node="process", **options) as second:
        assert (first.stats().processes, first.stats().alone_because) == (1, None)
        assert second.stats().alone_because == "node is set to process"
        until(lambda: first.stats().nodes == 2, "two nodes")
    monkeypatch.setenv("TIDEGATE_NODE", "process")
    with Limiter(RATE, **options) as first, Limiter(RATE, node="host", **options) as second:
        assert first.stats().alone_because and not second.stats().alone_because
    with pytest.raises(ValueError, match="use host or process"):
        Limiter(RATE, node="worker", **options)
