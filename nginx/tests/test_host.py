"""On Redis, an nginx's workers are one node."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from nginx_server import receive
from servers import until
from test_fleet import await_all_workers, shared
from test_lifecycle import upgrade


def served_at_once(server, count, key="a"):
    responses = list(map(receive, [server.send(f"/?key={key}") for _ in range(count)]))
    assert len({response.getheader("X-Worker") for response in responses}) > 1
    return sum(response.status == 200 for response in responses)


def hand_over(server, replace_workers):
    """The table ends with its last process, so an old worker stays until a new one has joined."""
    old = until(server.workers)
    with ThreadPoolExecutor(1) as pool, server.connect() as lingering:
        # The first request shows that a worker has the connection, and the second never ends.
        lingering.sendall(b"GET /free HTTP/1.1\r\nHost: a\r\n\r\nGET /free")
        assert lingering.recv(1)
        replaced = pool.submit(replace_workers)
        until(lambda: int(server.get("/?key=other").getheader("X-Worker")) not in old)
    replaced.result()


@pytest.fixture
def start(nginx, redis):
    def with_four_workers(**settings):
        server = nginx(shared(redis.url, **settings), workers=4).start()
        await_all_workers(server)
        return server

    return with_four_workers


def test_a_burst_is_held_as_by_limit_req_through_a_reload_and_an_upgrade(start, redis, tidegate):
    server = start(use="burst=12 nodelay")
    assert served_at_once(server, 80) == 13
    assert server.admitted(5, "/?key=b") == server.admitted(5, "/?key=c") == 5
    hand_over(server, server.reload)
    assert served_at_once(server, 80, "b") == 8
    hand_over(server, lambda: upgrade(server, server.folder / "nginx.pid"))
    assert served_at_once(server, 80, "c") == 8
    for key in "abc":
        status = ("status", key, "--name", "api", "--store", redis.url, "--json")
        until(lambda status=status: json.loads(tidegate(*status))["rates"][0]["used"] == 13)


def test_delays_are_spaced_among_the_workers(start):
    server = start(use="burst=20; tidegate_req_dry_run on")
    assert served_at_once(server, 18) == 18
    excesses = re.findall(r"delaying request, dry run, excess: ([\d.]+)", server.log())
    assert sorted(round(float(excess)) for excess in excesses) == list(range(1, 18))


def test_remaining_falls_by_one_whichever_worker_answers(start):
    server = start(use="burst=999 nodelay")
    responses = [server.get("/?key=a") for _ in range(40)]
    assert len({response.getheader("X-Worker") for response in responses}) > 1
    remaining = [int(response.getheader("X-RateLimit-Remaining")) for response in responses]
    assert remaining == list(range(999, 959, -1))


def test_a_worker_that_starts_in_an_outage_knows_what_its_host_knows(start, redis):
    server = start(options="", use="burst=12 nodelay")
    assert server.admitted(10, "/?key=a") == 10
    redis.stop()
    _, *killed = sorted(until(server.workers), reverse=True)
    for pid in killed:
        os.kill(pid, signal.SIGKILL)
    until(lambda: (workers := server.workers()) and workers.isdisjoint(killed))
    await_all_workers(server)
    assert served_at_once(server, 80) == 3


@pytest.mark.parametrize("by", ["parameter", "environment"])
def test_each_worker_can_be_a_node(start, redis, tidegate, monkeypatch, by):
    if by == "environment":
        monkeypatch.setenv("TIDEGATE_NODE", "process")
    server = start(options="timeout=60s node=process" if by == "parameter" else "timeout=60s")

    def nodes():
        limiters = json.loads(tidegate("list", "--json", "--store", redis.url))["limiters"]
        return {node["pid"] for limiter in limiters for node in limiter["nodes"]}

    until(lambda: nodes() == server.workers())


def test_a_wrong_choice_of_node_fails_the_configuration(nginx, redis, monkeypatch):
    status, errors = nginx(shared(redis.url, "node=worker")).run("-t")
    assert status and "use host or process" in errors
    monkeypatch.setenv("TIDEGATE_NODE", "worker")
    status, errors = nginx(shared(redis.url)).run("-t")
    assert status and "TIDEGATE_NODE must be host or process" in errors


@pytest.mark.parametrize("mode", ["eventual", "strict"])
def test_delays_are_spaced_in_a_location_of_two_zones(start, redis, mode):
    options = f"mode={mode} timeout=60s"
    other = f"tidegate_req_zone $arg_key zone=other:1m rate=1r/m store={redis.url} {options}"
    use = "burst=99; tidegate_req zone=other burst=30; tidegate_req_dry_run on"
    server = start(options=f"{options}; {other}", use=use)
    with redis.frozen():
        waiting = [server.send("/?key=a") for _ in range(25)]
    assert [receive(connection).status for connection in waiting] == [200] * 25
    excesses = re.findall(r'excess: ([\d.]+), by zone "api"', server.log())
    assert sorted(round(float(excess)) for excess in excesses) == list(range(1, 25))
