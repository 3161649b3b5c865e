"""A whole incident against real gunicorn workers, with no deploy."""

import ipaddress
import json
import subprocess
import sys
from datetime import timedelta

import pytest
from servers import PATIENCE, until
from tidegate import Limiter
from tidegate.admin import ALL, Admin

APP = """
import os
import tidegate
from tidegate.wsgi import RateLimitMiddleware

api = tidegate.Limiter("100/366 days", name="api", store=os.environ["STORE"], timeout=60)
# The requests that wait for a change must not use it up.
plan = api.with_rate("900000/366 days")

def hello(environ, start_response):
    start_response("200 OK", [])
    return [b"hello"]

app = RateLimitMiddleware(hello, limiter=lambda environ: plan, trusted_proxies=["loopback"])
"""


@pytest.fixture(params=["redis", "shm"])
def store(request, start_redis, tmp_path):
    return start_redis().url if request.param == "redis" else f"shm://{tmp_path}/store"


def test_find_block_exempt_cap_read_the_log_and_undo(store, serve, tmp_path):
    (tmp_path / "served.py").write_text(APP)
    arguments = ("--bind", "fd://{fd}", "--workers", "4", "--no-control-socket", "served:app")
    server = serve("gunicorn", *arguments, env={"STORE": store})

    def command(*words):
        return [sys.executable, "-m", "tidegate", *words, "--store", store, "--json"]

    def tidegate(*words):
        return json.loads(subprocess.run(command(*words), capture_output=True, check=True).stdout)

    def answers(address):
        """Enough requests to reach every worker, as a rule."""
        got = (server.get(headers={"X-Forwarded-For": address}) for _ in range(12))
        return {(status, headers["X-RateLimit-Limit"]) for status, headers, _ in got}

    def busiest_network():
        for host in range(60):
            for address in (f"198.51.100.{host}", f"10.{host}.0.1"):
                assert server.get(headers={"X-Forwarded-For": address})[0] == 200
        networks = tidegate("top", "--by", "admitted", "--group", "24")["networks"]
        return networks and networks[0]["admitted"] >= 20 and networks[0]["network"]

    assert answers("203.0.113.1") == {(200, "900000")}
    network = until(busiest_network, "top to show the network")
    assert network == "198.51.100.0/24"

    tidegate("block", network, "--all", "--reason", "case 42")
    tidegate("exempt", "198.51.100.5", "--name", "api", "--for", "7d")
    tidegate("set", "--name", "api", "--at-most", "5/366 days")
    until(lambda: answers("203.0.113.1") == {(429, "5")}, "the cap on a customer's plan")
    until(lambda: answers("198.51.100.5") == {(200, None)}, "the partner to be served")
    assert {status for status, _ in answers("198.51.100.200")} == {429}

    changes = tidegate("log")["changes"]
    assert [it["change"].split()[0] for it in changes] == ["sample", "block", "exempt", "set"]
    assert changes[1]["reason"] == "case 42"

    tidegate("unset", network, "198.51.100.5", "--all")
    tidegate("unset", "--name", "api")
    for address in ("203.0.113.1", "198.51.100.5", "198.51.100.200"):
        until(lambda it=address: answers(it) == {(200, "900000")}, "all to be as before")
    assert tidegate("list")["limiters"][0]["controls"] == []


def test_admin_has_the_same_verbs(store):
    admin, week = Admin(store, timeout=timedelta(seconds=PATIENCE)), timedelta(days=7)
    with Limiter("9/366 days", name="api", store=store, timeout=PATIENCE) as api:
        assert admin.top(by="admitted", group=24, since=timedelta(hours=1)).sampled_for == 0
        assert admin.top(addresses=True).keys == ()
        block = admin.block("api", ipaddress.ip_network("198.51.100.0/24"), week, reason="case 42")
        assert (block.kind, block.network, block.digest) == ("block", "198.51.100.0/24", None)
        assert [it.kind for it in admin.exempt(ALL, ["198.51.100.5", 7])] == ["exempt"] * 2
        assert admin.set(ALL, at_most="2/366 days")[0].kind == "at_most"
        until(lambda: api.peek("k").limit == 2, "the controls")
        assert not api.allow("198.51.100.6") and api.check("198.51.100.5", 50).limit is None
        api.flush(PATIENCE)
        (network,) = admin.top("api", by="admitted", group=24).networks
        assert (network.network, network.admitted) == ("198.51.100.0/24", 1)
        assert admin.top(addresses=True).keys[0].address == "198.51.100.6"
        assert [it.reason for it in admin.log()] == [None, None, "case 42", None, None]
        assert len(admin.unset(ALL, {block.network, "198.51.100.5", 7}) + admin.unset(ALL)) == 4
        with pytest.raises(TypeError, match="ALL"):
            admin.block(None, "k")
        with pytest.raises(ValueError, match="is not a network"):
            admin.block("api", "198.51.100.0/99")
