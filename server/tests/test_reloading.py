import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from program import rule, rules
from protocol import OK, descriptor, standing


@pytest.fixture(params=["memory", "redis"])
def store(request, start_redis):
    return ("--store", start_redis().url if request.param == "redis" else "memory://")


def test_counts_carry_over(serve, store):
    server = serve(rules(rule("a", 3), rule("b", 2, shadow_mode=True), rule("gone", 1)), *store)
    own = descriptor("own=1", limit=(2, "YEAR"))
    assert server.admits("a=1", "b=1", own, times=2) == 2
    server.reload(rules(rule("new", 1), rule("b", 2), rule("a", 5)))
    assert [server.admits(it, times=9) for it in ["a=1", "b=1", own]] == [3, 0, 0]
    assert [server.admits(it, times=9) for it in ["new=1", "gone=1"]] == [1, 9]
    assert server.metric("tidegate_server_hits_total", limiter="edge:b", outcome="ok") == 1
    assert "edge:gone" not in server.http("/metrics")[1]


def test_counts_carry_over_to_another_mode(serve, store):
    server = serve(rules(rule("a", 5)), *store)
    assert server.admits("a=1", times=2) == 2
    server.reload(rules(rule("a", 5, {"mode": "strict"})))
    assert server.admits("a=1", times=9) == 3


def test_another_window_starts_afresh(serve, store):
    server = serve(rules(rule("a", 2)), *store)
    assert server.admits("a=1", times=3) == 2
    server.reload(rules(rule("a", limit={"rate": "2/366 days"})))
    assert server.admits("a=1", times=3) == 2


def test_a_bad_file_leaves_the_old_rules_and_says_why(serve):
    server = serve(rules(rule("a", 3)))
    server.reload(rules(rule("a", 9), rule("b", 1, {"unit": "eon"})), "keeping the old rules")
    assert f"{server.config}:4:" in server.log() and "unknown unit `eon`" in server.log()
    assert server.metric("tidegate_server_config_stale") == 1
    server.after(server.config.unlink, "No such file")
    assert server.admits("a=1", times=4) == 3
    server.after(lambda: server.config.write_text(rules(rule("a", 5))))
    assert server.admits("a=1", times=9) == 1
    assert server.metric("tidegate_server_config_stale") == 0
    assert server.metric("tidegate_server_reloads_total") == 1


def publish(link, version, path, limit):
    """Writes a new folder beside the link, and swaps the link to it."""
    file = link.with_name(version) / path
    file.parent.mkdir(parents=True)
    file.write_text(rules(rule("a", limit)))
    link.with_name("..link").symlink_to(version)
    link.with_name("..link").replace(link)


def test_a_swapped_link_as_in_a_config_map(tmp_path, launch):
    mount = tmp_path / "mount"
    publish(mount / "..data", "..1", "rules.yaml", 2)
    (mount / "rules.yaml").symlink_to("..data/rules.yaml")
    server = launch("--config", mount, "--grpc", 0, "--http", 0)
    assert server.admits("a=1", times=2) == 2
    server.after(lambda: publish(mount / "..data", "..2", "rules.yaml", 5))
    assert server.admits("a=1", times=9) == 3
    assert "ignored" not in server.log()


def test_a_swapped_runtime_root(tmp_path, launch):
    root, path = tmp_path / "current", "ratelimit/config/rules.yaml"
    publish(root, "1", path, 2)
    server = launch(RUNTIME_ROOT=root, RUNTIME_SUBDIRECTORY="ratelimit", PORT="0", GRPC_PORT="0")
    assert server.admits("a=1", times=2) == 2
    server.after(lambda: publish(root, "2", path, 5))
    assert server.admits("a=1", times=9) == 3


def test_reloads_under_load_drop_no_request_and_no_count(serve, store):
    def version(number):
        passing = rule("b", limit={"rate": f"1000000/{number + 1} days"})
        return rules(rule("a", 1_000_000 + number), passing, rule(f"only-{number}", 1))

    server, done = serve(version(0), *store), threading.Event()

    def load():
        limits = []
        while not done.is_set():
            response = server.ask("a=1", "b=1")
            assert response.overall_code == OK
            limits.append(response.statuses[0].current_limit.requests_per_unit)
        return limits

    with ThreadPoolExecutor(4) as pool:
        callers = [pool.submit(load) for _ in range(4)]
        try:
            for number in range(1, 6):
                server.reload(version(number))
        finally:
            done.set()
    limits = [limit for caller in callers for limit in caller.result()]
    assert len(set(limits)) > 2
    assert standing(server.ask("a=1")) == [(OK, 1_000_005 - len(limits) - 1)]
