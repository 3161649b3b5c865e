"""Zones with a store that other hosts share."""

import contextlib
import json
import os
import re
import select
import subprocess
import time

import pytest
from nginx_server import receive
from servers import free_port, until

MODES = ["eventual", "leased", "strict"]


def shared(url, options="timeout=60s", use="burst=39 nodelay"):
    return f"""
        tidegate_req_zone $arg_key zone=api:1m rate=1r/h store={url} {options};
        add_header X-Worker $pid always;
        tidegate_req_status 429;
        tidegate_req_headers on;
        server {{ LISTEN;
            location / {{ tidegate_req zone=api {use}; SERVE; }}
            location /free {{ SERVE; }} }}"""


@pytest.fixture
def used(tidegate):
    def in_store(redis, key):
        status = tidegate("status", key, "--name", "api", "--store", redis.url, "--json")
        return json.loads(status)["rates"][0]["used"]

    return in_store


def await_all_workers(server):
    """Returns when each worker has answered from its own limiter."""
    seen, workers = set(), until(server.workers)

    def have_answered():
        seen.add(int(server.get(f"/?key={os.urandom(8).hex()}").getheader("X-Worker")))
        return seen >= workers

    until(have_answered)


@pytest.mark.parametrize("mode", MODES)
def test_two_servers_of_four_workers_share_one_limit(nginx, redis, used, mode):
    options = f"mode={mode} timeout=60s node=process"
    servers = [nginx(shared(redis.url, options), workers=4) for _ in range(2)]
    for server in servers:
        await_all_workers(server.start())
    admitted, workers = 0, set()
    for _ in range(20):
        for response in map(receive, [server.send("/?key=a") for server in servers * 4]):
            admitted += response.status == 200
            workers.add(response.getheader("X-Worker"))
        if mode == "eventual":
            # Overshoot grows with the time that news takes, which a loaded machine stretches.
            until(lambda least=admitted: used(redis, "a") >= least)
    assert len(workers) == 8
    if mode == "eventual":
        assert 40 <= admitted <= 56
    elif mode == "leased":
        assert 30 <= admitted <= 40
    else:
        assert admitted == 40


@pytest.mark.parametrize("mode", MODES)
def test_new_workers_give_no_fresh_allowance(nginx, redis, used, mode):
    server = nginx(shared(redis.url, f"mode={mode} timeout=60s")).start()
    assert server.admitted(30, "/?key=a") == 30
    server.reload()
    assert server.admitted(20, "/?key=a") == 10
    until(lambda: used(redis, "a") == 40)
    server.kill_workers()
    assert server.admitted(20, "/?key=a") == 0
    assert nginx(shared(redis.url, f"mode={mode} timeout=60s")).start().admitted(5, "/?key=a") == 0


def test_a_leased_zone_delays_nobody_for_its_credit(nginx, redis):
    http = shared(redis.url, "mode=leased timeout=60s", "burst=999; tidegate_req_dry_run on")
    server = nginx(http).start()
    assert server.admitted(50, "/?key=a") == 50
    excesses = re.findall(r"delaying request, dry run, excess: ([\d.]+)", server.log())
    assert [round(float(excess)) for excess in excesses] == list(range(1, 50))


def test_a_frozen_redis_is_logged_and_frees_no_key(nginx, redis, used):
    server = nginx(shared(redis.url), log_level="error").start()
    assert server.admitted(50, "/?key=a") == 40
    with redis.frozen():
        assert server.admitted(50, "/?key=b") == 40
        until(lambda: "limiter `api`: outage" in server.log())
        assert server.admitted(10, "/?key=a") == 0
    until(lambda: "the outage ended" in server.log())
    until(lambda: used(redis, "b") == 40)


@pytest.mark.parametrize("mode", ["leased", "strict"])
def test_a_worker_serves_others_while_checks_wait(nginx, redis, mode):
    server = nginx(shared(redis.url, f"mode={mode} timeout=60s")).start()
    await_all_workers(server)
    (worker,) = server.workers()

    def answers_awaited():
        links = []
        for entry in os.scandir(f"/proc/{worker}/fd"):
            with contextlib.suppress(FileNotFoundError):
                links.append(os.readlink(entry))
        return sum("eventfd" in link for link in links)

    idle = answers_awaited()
    with redis.frozen():
        waiting = [server.send(f"/?key={number}") for number in range(100)]
        until(lambda: answers_awaited() >= idle + 100)
        assert server.statuses(20, "/free") == [200] * 20
        assert select.select(waiting, [], [], 0)[0] == []
        for connection in waiting[50:]:
            connection.close()
    assert [receive(connection).status for connection in waiting[:50]] == [200] * 50
    until(lambda: answers_awaited() <= idle)


def test_a_reload_waits_for_a_check_that_is_under_way(nginx, redis):
    server = nginx(shared(redis.url, "mode=strict timeout=60s")).start()
    await_all_workers(server)
    with redis.frozen():
        waiting = server.send("/?key=a")
        assert server.get("/free").status == 200
        assert server.run("-s", "reload")[0] == 0
        until(lambda: "gracefully shutting down" in server.log())
        # The new worker has not heard from Redis, and holds only the requests of its zone.
        held = server.send("/?key=a")
        assert server.get("/free").status == 200
    assert [receive(waiting).status, receive(held).status] == [200, 200]


@pytest.fixture
def start_preloaded(tmp_path, monkeypatch):
    """Starts a server in which the functions of a C source replace those of libc."""

    def start(server, source, **env):
        library = tmp_path / "preloaded.so"
        command = ["cc", "-Wall", "-Werror", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
        subprocess.run(command, input=source, text=True, check=True)
        with monkeypatch.context() as patch:
            for name, value in {"LD_PRELOAD": str(library), **env}.items():
                patch.setenv(name, value)
            server.start()

    return start


RUNS_OUT_OF_EVENTFDS = r"""
#include <errno.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>
int eventfd(unsigned count, int flags) {
    if (access("FLAG", F_OK) != 0) return syscall(SYS_eventfd2, count, flags);
    fputs("no descriptor left\n", stderr);
    errno = EMFILE;
    return -1;
}
"""


def test_a_check_is_answered_when_the_worker_has_no_descriptor_left(
    nginx, redis, start_preloaded, worker_folder
):
    """Only the answers go short, since under a real limit nginx might fail to accept a client."""
    server, flag = nginx(shared(redis.url, "mode=strict timeout=60s")), worker_folder / "flag"
    start_preloaded(server, RUNS_OUT_OF_EVENTFDS.replace("FLAG", str(flag)))
    await_all_workers(server)
    flag.touch()
    with redis.frozen():
        waiting = [server.send("/?key=a") for _ in range(50)]
        until(lambda: server.log().count("no descriptor left") >= 50, "every check to go without")
    assert sorted(receive(connection).status for connection in waiting) == [200] * 40 + [429] * 10


@pytest.mark.parametrize(("policy", "status"), [("deny", 503), ("local", 200)])
def test_a_strict_zone_follows_its_policy_in_an_outage(nginx, redis, policy, status):
    server = nginx(shared(redis.url, f"mode=strict on_outage={policy}")).start()
    until(lambda: server.get("/?key=first").status == 200)
    with redis.frozen():
        assert server.statuses(5, "/?key=a") == [status] * 5
        server.reload()
        assert server.statuses(5, "/?key=a") == [status] * 5
        assert ('the store of zone "api" is unreachable' in server.log()) == (policy == "deny")
    until(lambda: server.get("/?key=b").status == 200)


def test_nginx_starts_while_redis_is_down_and_joins_later(nginx, redis):
    redis.stop()
    server = nginx(shared(redis.url)).start()
    assert server.admitted(50, "/?key=a") == 40
    redis.start()
    until(lambda: redis.client.keys("tidegate:*:api:b:*"))


@pytest.mark.parametrize(("policy", "admitted"), [("deny", 0), ("local", 40)])
def test_a_worker_that_is_rejected_keeps_trying(nginx, start_redis, policy, admitted):
    redis = start_redis(password="SECRET")
    server = nginx(shared(redis.url, f"mode=strict on_outage={policy} timeout=60s")).start()
    assert server.admitted(50, "/?key=a") == 40
    redis.client.config_set("requirepass", "other")
    server.kill_workers()
    assert server.admitted(50, "/?key=b") == admitted
    until(lambda: "cannot join the store yet" in server.log())
    assert "SECRET" not in server.log()
    redis.client.config_set("requirepass", "SECRET")
    until(lambda: server.get("/?key=a").status == 429 and server.get("/?key=c").status == 200)


def test_servers_share_a_limit_by_gossip(nginx):
    def start(address, peers=""):
        url = f"gossip://{address}?{peers}secret={'s' * 32}"
        return nginx(shared(url, use="cost=$arg_cost").replace("1r/h", "5/366days")).start()

    # The master takes a port for a moment, so each server has a range.
    port = free_port()
    first = start(f"127.0.0.1:{port}-{port + 1}")
    assert first.admitted(9, "/?key=a") == 5
    second = start("127.0.0.1:0", f"peers=127.0.0.1:{port}-{port + 1}&")
    assert second.admitted(2, "/?key=b") == 2
    until(lambda: first.get("/?key=b&cost=0").getheader("X-RateLimit-Remaining") == "3")


def test_an_idle_worker_logs_a_warning_with_its_own_time(nginx, redis):
    server = nginx(shared(redis.url)).start()
    await_all_workers(server)
    redis.stop()
    assert server.get("/?key=a").status == 200
    until(lambda: "limiter `api`: outage" in server.log())
    # nginx reads the clock only when its event loop wakes.
    later = int(time.time()) + 2
    until(lambda: time.time() >= later)
    earlier = len(server.log())
    redis.start()
    ended = re.compile(r"(\S+ \S+) \[error\] .*the outage ended")
    logged = until(lambda: ended.search(server.log(), earlier))[1]
    assert time.mktime(time.strptime(logged, "%Y/%m/%d %H:%M:%S")) >= later


KEEPS_EVENTFDS = """
#include <sys/syscall.h>
#include <unistd.h>
int eventfd(unsigned count, int flags) {
    int fd = syscall(SYS_eventfd2, count, flags);
    return dup(fd) < 0 ? -1 : fd;
}
"""


def test_an_answer_wakes_nothing_once_it_is_taken(nginx, redis, start_preloaded):
    """A child that another module forks keeps each descriptor open, as the copies here do."""
    server = nginx(shared(redis.url, "mode=strict timeout=60s"))
    # Freed memory is overwritten, so that a use of it shows.
    start_preloaded(server, KEEPS_EVENTFDS, MALLOC_PERTURB_="165")
    assert server.admitted(50, "/?key=a") == 40
