"""Reloads, restarts, killed workers and clients that leave, mostly with no store."""

import contextlib
import json
import operator
import os
import signal
import subprocess
from pathlib import Path

import pytest
from nginx_server import receive, state_of
from servers import free_port, until


def limited(zone="", use="burst=19 nodelay", rate="1r/h"):
    return f"""
        tidegate_req_zone $binary_remote_addr zone=api:1m rate={rate} {zone};
        add_header X-Worker $pid always;
        log_format status '$status $tidegate_req_status';
        server {{ LISTEN; access_log status.log status;
            location / {{ tidegate_req zone=api {use}; SERVE; }} }}"""


def folder_of(server):
    return Path(server.private_store.removeprefix("shm://"))


def descriptors(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def upgrade(server, pid_file):
    old = server.master
    os.kill(old, signal.SIGUSR2)
    until(lambda: Path(f"{pid_file}.oldbin").exists() and pid_file.exists())
    server.master = int(until(pid_file.read_text))
    os.kill(old, signal.SIGQUIT)
    until(lambda: not state_of(old))


@contextlib.contextmanager
def twin_of(first, second):
    """Runs `second` with the pid path of `first`, as if each had it in a container of its own."""
    pid_file = first.folder / "nginx.pid"
    second.path.write_text(second.path.read_text().replace("nginx.pid", str(pid_file)))
    pid_file.unlink()
    assert second.run()[0] == 0
    second.master = int(until(lambda: pid_file.exists() and pid_file.read_text()))
    try:
        yield second
    finally:
        second.stop()
        pid_file.write_text(str(first.master))


def test_unprivileged_workers_share_one_exact_table(nginx):
    server = nginx(limited(), workers=4).start()
    responses = [receive(sent) for sent in [server.send() for _ in range(200)]]
    assert [response.status for response in responses].count(200) == 20
    assert {int(response.getheader("X-Worker")) for response in responses} == server.workers()
    for pid in server.workers():
        assert "\nUid:\t0\t" not in Path(f"/proc/{pid}/status").read_text()


def test_a_table_grows_in_the_workers_to_hold_its_zone(nginx):
    server = nginx(limited(use="burst=1 nodelay").replace("$binary_remote_addr", "$uri"), workers=2)
    server.start()
    pages = ["curl", "--silent", "--noproxy", "*", "--head"]
    pages.append(f"http://127.0.0.1:{server.port}/[1-3000]")
    served = [subprocess.check_output(pages).count(b" 200 OK") for _ in range(3)]
    assert served == [3000, 3000, 0]


def test_counts_survive_reloads_tests_and_killed_workers(nginx):
    server = nginx(limited(), workers=2).start()
    assert server.admitted(5) == 5
    server.reload()
    assert server.admitted(5) == 5
    server.kill_workers()
    assert server.run("-t")[0] == 0
    assert server.admitted(30) == 10
    server.configure(limited(use="burst=22 nodelay", rate="2r/h"))
    server.reload()
    assert server.admitted(30) == 3


def test_a_reload_that_fails_leaves_the_old_limit(nginx):
    server = nginx(limited()).start()
    assert server.admitted(15) == 15
    server.configure(limited() + "tidegate_req_zone $uri zone=bad:1m store=redis://127.0.0.1:x;")
    os.kill(server.master, signal.SIGHUP)
    until(lambda: 'zone "bad"' in server.log())
    assert server.admitted(15) == 5


def test_a_new_binary_goes_on_with_the_counts(nginx):
    server = nginx(limited()).start()
    assert server.admitted(15) == 15
    upgrade(server, server.folder / "nginx.pid")
    assert server.admitted(15) == 5
    assert folder_of(server).exists()


def test_each_nginx_has_its_own_table_which_goes_when_it_stops(nginx):
    first, second = nginx(limited()).start(), nginx(limited()).start()
    assert (first.admitted(30), second.admitted(30)) == (20, 20)
    assert folder_of(first).exists()
    first.stop()
    assert not folder_of(first).exists()
    assert (first.start().admitted(30), second.admitted(30)) == (20, 0)


def test_a_start_after_a_crash_is_clean(nginx):
    server = nginx(limited()).start()
    assert server.admitted(30) == 20
    processes = [server.master, *server.workers()]
    for pid in processes:
        os.kill(pid, signal.SIGKILL)
    until(lambda: not any(map(state_of, processes)))
    assert server.start().admitted(30) == 20


def test_a_second_nginx_with_the_same_pid_path_counts_apart(nginx):
    first = nginx(limited()).start()
    assert first.admitted(15) == 15
    with twin_of(first, nginx(limited())) as second:
        assert (second.admitted(30), first.admitted(30)) == (20, 5)
        assert Path(f"{folder_of(first)}.2").exists()
    assert not Path(f"{folder_of(first)}.2").exists()


def test_a_new_binary_keeps_to_its_own_table_beside_another_nginx(nginx):
    first = nginx(limited()).start()
    assert first.admitted(5) == 5
    with twin_of(first, nginx(limited())) as second:
        assert second.admitted(18) == 18
        upgrade(second, first.folder / "nginx.pid")
        assert (second.admitted(30), first.admitted(30)) == (2, 15)


def test_a_reload_does_not_return_to_a_folder_that_another_nginx_has_taken(nginx):
    first = nginx(limited()).start()
    first.configure("server { LISTEN; }")
    first.reload()
    until(lambda: not folder_of(first).exists())
    with twin_of(first, nginx(limited())) as second:
        assert second.admitted(15) == 15
        first.configure(limited())
        old = until(first.workers)
        os.kill(first.master, signal.SIGHUP)
        until(lambda: first.workers() - old)
        assert (first.admitted(30), second.admitted(30)) == (20, 5)


def test_two_nginx_share_a_table_that_both_name(nginx, worker_folder):
    first, second = (nginx(limited(f"store=shm://{worker_folder}/shm")).start() for _ in range(2))
    assert (first.admitted(15), second.admitted(15)) == (15, 5)


@pytest.mark.parametrize("has_redis", [False, True])
def test_reloads_leak_nothing_in_the_master(nginx, redis, has_redis):
    server = nginx(limited(f"store={redis.url}" if has_redis else "")).start()
    server.reload()

    def held():
        threads = len(os.listdir(f"/proc/{server.master}/task"))
        tables = Path(f"/proc/{server.master}/maps").read_text().count("/dev/shm/")
        return threads, descriptors(server.master), tables

    _, *before = held()
    for _ in range(4):
        server.reload()
    until(lambda: all(map(operator.le, held(), [1, *before])), f"the master to hold {before}")


def test_the_node_is_one_of_the_workers(nginx, redis, tidegate):
    cache = "proxy_cache_path cache keys_zone=cache:1m;"
    server = nginx(cache + limited(f"store={redis.url}"), workers=2).start()
    until(lambda: len(server.children()) == 4)

    def nodes():
        limiters = json.loads(tidegate("list", "--json", "--store", redis.url))["limiters"]
        return {node["pid"] for limiter in limiters for node in limiter["nodes"]}

    until(lambda: len(listed := nodes()) == 1 and listed < server.workers())


def test_clients_that_leave_while_delayed_are_dropped_and_stay_counted(nginx):
    server = nginx(limited(use="burst=19")).start()
    (worker,) = server.workers()
    assert server.get().status == 200
    until(lambda: server.log("status.log"))
    idle = descriptors(worker)
    waiting = [server.send() for _ in range(15)]
    until(lambda: server.log().count("delaying request") == 15)
    for connection in waiting:
        connection.close()
    # These may have left before nginx reads their request.
    for _ in range(4):
        server.send().close()
    until(lambda: server.log("status.log").count("499 DELAYED") == 19)
    until(lambda: descriptors(worker) <= idle)
    assert server.get().status == 503


def test_an_http2_client_may_leave_while_delayed(nginx):
    server = nginx(limited(use="burst=19").replace("LISTEN", "LISTEN http2")).start()
    curl = ["curl", "--silent", "--noproxy", "*", "--head", "--http2-prior-knowledge"]
    curl.append(f"http://127.0.0.1:{server.port}/")
    assert subprocess.check_output(curl).startswith(b"HTTP/2 200")
    with subprocess.Popen(curl) as delayed:
        until(lambda: "delaying request" in server.log())
        delayed.kill()
    until(lambda: "499 DELAYED" in server.log("status.log"))


def test_a_delayed_request_keeps_its_body_and_its_connection_through_a_reload(nginx):
    port = free_port()
    server = nginx(f"""
        tidegate_req_zone all zone=api:1m rate=1r/s;
        log_format body '$tidegate_req_status $request_body';
        server {{ listen 127.0.0.1:{port}; return 204; }}
        server {{ LISTEN; access_log body.log body;
            location / {{ tidegate_req zone=api burst=9 cost=3;
                proxy_pass http://127.0.0.1:{port}; }} }}""").start()
    assert server.get().status == 204
    connection = server.send("/", {"Content-Length": 4})
    connection.sendall(b"body")
    until(lambda: "delaying request" in server.log())
    assert server.run("-s", "reload")[0] == 0
    assert receive(connection).status == 204
    until(lambda: server.log("body.log").splitlines() == ["PASSED -", "DELAYED body"])
