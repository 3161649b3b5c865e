"""Sub-interpreters, and the servers that embed Python, with their default settings."""

import contextlib
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hosts import Apache, Uwsgi, install_packages
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.parser import text_string_to_metric_families
from servers import PATIENCE, flood_several_workers, run_python, until

APP = """
import os
from tidegate import Limiter, prometheus
from tidegate.wsgi import RateLimitMiddleware

store, name = os.environ["STORE"], os.environ["NAME"]
strict = Limiter("100/366 days", name=name, store=store, mode="strict", timeout=60)
dry = Limiter("0/day", name="dry", store="memory://", dry_run=True)
closed = Limiter("0/day", name="closed", store="memory://")
prometheus.watch(strict, dry, closed)

def inner(environ, start_response):
    if environ["PATH_INFO"] == "/metrics":
        start_response("200 OK", [])
        return [prometheus.render()]
    dry.allow("k")
    start_response("200 OK" if strict.allow("k") else "403 Forbidden", [])
    return [b"%d" % os.getpid()]

application = RateLimitMiddleware(inner, closed, exempt=["/metrics", "/work"])
"""

IN_EACH_INTERPRETER = """
import asyncio, sys, uuid
sys.path[:] = {path!r}
import tidegate
from tidegate import prometheus

limiter = tidegate.Limiter("2/366 days", name={name!r}, store={url!r}, mode="strict", timeout=60)
prometheus.watch(limiter)
key = uuid.uuid4()
assert [limiter.allow(k) for k in (str(key), key, str(key))] == [True, True, False]
waiting = asyncio.wait_for(limiter.acheck(uuid.uuid4()), 60)
assert asyncio.new_event_loop().run_until_complete(waiting)
assert isinstance(limiter.stats(), tidegate.Stats)
assert b"tidegate_connected" in prometheus.render()
for bad in (lambda: limiter.allow(None), lambda: limiter.check("k", -1)):
    try:
        bad()
    except (TypeError, ValueError):
        continue
    raise AssertionError("no error")
"""


def test_sub_interpreters_check_report_and_end(redis_server, name, tmp_path, monkeypatch):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    source = IN_EACH_INTERPRETER.format(path=sys.path, name=name, url=redis_server.url)
    # This is the kind of interpreter that mod_wsgi and uWSGI make. Each is ended before the next.
    script = """
        import _testcapi, sys
        for _ in range(3):
            assert _testcapi.run_in_subinterp(sys.argv[1]) == 0
        exec(sys.argv[1])
    """
    run_python(script, source)
    assert redis_server.count(name) == 4 * 3


@pytest.fixture
def host(redis_server, name):
    """Starts a server on `APP`, in a folder that any user can write to."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        metrics = Path(folder, "metrics")
        metrics.mkdir()
        for shared in (Path(folder), metrics):
            shared.chmod(0o777)
        install_packages(folder)
        env = {"STORE": redis_server.url, "NAME": name, "PROMETHEUS_MULTIPROC_DIR": str(metrics)}

        def start(kind, *arguments, source=APP):
            Path(folder, "app.py").write_text(source)
            server = kind(folder, *arguments, env=env)
            running.callback(lambda: print(server.log()))
            running.callback(server.kill)
            server.metrics = metrics
            return server

        yield start


def total(text, metric, limiter):
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
    return sum(s.value for s in samples if (s.name, s.labels["limiter"]) == (metric, limiter))


def keeps_one_limit_and_counts_every_request(server, prefixes, name):
    def get(path, number):
        return server.get(prefixes[number % len(prefixes)] + path)

    work = flood_several_workers(lambda number: get("/work", number), 193)
    with ThreadPoolExecutor(8) as clients:
        refused = list(clients.map(lambda number: get("/other", number)[0], range(20)))
    assert sorted(work) == [200] * 100 + [403] * (len(work) - 100)
    assert refused == [429] * 20

    # No worker is asked, so each must report while it is idle.
    def is_reported():
        registry = CollectorRegistry()
        MultiProcessCollector(registry, server.metrics)
        text = generate_latest(registry).decode()
        return total(text, "tidegate_would_refuse_total", "dry") == len(work)

    until(is_reported, "every request to be reported")
    scraped = get("/metrics", 0)[2].decode()
    assert total(scraped, "tidegate_would_refuse_total", "dry") == len(work)
    assert total(scraped, "tidegate_http_refused_total", "closed") == 20
    assert total(scraped, "tidegate_connected", name) == 1
    assert "Traceback" not in server.log()


@pytest.mark.parametrize(
    "options",
    ["", "--master", "--master --threads 2", "--master --lazy-apps", "--py-call-osafterfork"],
)
def test_uwsgi_keeps_one_limit_and_counts_every_request(host, name, options):
    server = host(Uwsgi, "--processes", "4", *options.split())
    keeps_one_limit_and_counts_every_request(server, [""], name)


def test_uwsgi_still_calls_the_applications_own_fork_hook(host):
    own_hook = "import uwsgi; uwsgi.post_fork_hook = lambda: print('own hook', flush=True)"
    server = host(Uwsgi, "--master", "--processes", "2", source=own_hook + APP)
    until(lambda: server.log().count("own hook") == 2, "both workers' hooks")


@pytest.mark.parametrize(
    "config",
    ["", "WSGIDaemonProcess app processes=2 python-path={folder}\nWSGIProcessGroup app"],
    ids=["embedded", "daemon"],
)
def test_mod_wsgi_keeps_one_limit_and_counts_every_request(host, name, config):
    server = host(Apache, config)
    keeps_one_limit_and_counts_every_request(server, ["/one", "/two"], name)
    server.process.terminate()
    assert server.process.wait(PATIENCE) == 0
    assert "exit signal" not in server.log() and "Fatal" not in server.log()
