"""Configurations too large for every rule to have a limiter ahead of its first call."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from program import PATIENCE, rule, rules, run, until
from protocol import OK, OVER, descriptor, request


def many(*others, limit=3):
    usual = f"{{key: k, value: '0', rate_limit: &usual {{unit: year, requests_per_unit: {limit}}}}}"
    rest = (f"{{key: k, value: '{number}', rate_limit: *usual}}" for number in range(1, 2100))
    return rules(usual, *rest, *others)


def built(server):
    return {labels["limiter"] for labels, _ in server.samples("tidegate_keys")}


def test_a_file_of_100_000_rules_loads(tmp_path):
    limit = "rate_limit: {unit: minute, requests_per_unit: 100}"
    lines = (f"- {{key: tenant, value: tenant-{number}, {limit}}}\n" for number in range(100_000))
    (tmp_path / "rules.yaml").write_text("domain: edge\ndescriptors:\n" + "".join(lines))
    done = run("tidegate-server", "--check", "--config", tmp_path)
    assert (done.stderr, done.stdout.count("100/minute")) == ("", 100_000)


@pytest.mark.parametrize("store", ["memory", "redis"])
def test_a_limiter_is_built_once_by_its_first_calls(serve, start_redis, store):
    url = start_redis().url if store == "redis" else "memory://"
    # A first call waits for no build in an outage, which a stall of two sync intervals would start.
    text = many(rule("exact", 3, {"mode": "strict"}))
    server = serve(text, "--store", url, "--sync-interval", "1h")
    assert built(server) == {"edge:k=0"}
    with ThreadPoolExecutor(8) as pool:
        for entry in ["k=7", "exact=1"]:
            assert sum(pool.map(server.admits, [entry] * 16)) == 3
    assert server.admits("k=8", "k=9", descriptor("k=10", limit=(2, "YEAR")), times=2) == 2
    assert len(built(server)) == 6
    server.reload(many(limit=5))
    assert [server.admits(it, times=9) for it in ["k=8", "k=10", "k=11"]] == [3, 3, 5]


def test_counts_in_redis_hold_from_the_first_call(serve, start_redis):
    redis = start_redis()
    options = ("--store", redis.url, "--node", "process", "--sync-interval", "2s")
    early, other = (serve(many(), *options) for _ in "12")
    assert other.admits("k=7", times=3) == 3
    until(lambda: redis.count("*") == 3, "the counts to be stored")
    assert early.admits("k=7") == 0
    late = serve(many(), *options)
    assert built(late) == {"edge:k=0", "edge:k=7"}
    with redis.frozen():
        assert late.admits("k=7") == 0


def test_a_first_call_does_not_outwait_its_caller_and_is_stored_later(serve, start_redis):
    redis = start_redis()
    server = serve(many(), "--store", redis.url)
    with redis.frozen():
        # The server waits half of the deadline, which leaves the other half for a stall.
        with ThreadPoolExecutor(4) as pool:
            calls = [pool.submit(server.method(), request("k=7"), timeout=8) for _ in range(4)]
        assert sum(it.result(PATIENCE).overall_code == OK for it in calls) == 3
        # Only the first refusal is charged, but two at once can each seem to be the first.
        assert server.method()(request("k=7"), timeout=8).overall_code == OVER
        assert built(server) == {"edge:k=0"}
    until(lambda: redis.count("*") == 4, "the counts to be stored")
    assert server.admits("k=7") == 0 and "edge:k=7" in built(server)


def test_first_calls_in_an_outage_are_limited_and_stored_later(serve, start_redis):
    redis = start_redis()
    server = serve(many(), "--store", redis.url, timeout="250ms")
    until(server.is_healthy, "the server to be ready")
    with redis.frozen():
        until(lambda: server.metric("tidegate_connected") == 0, "the outage")
        assert [server.admits(f"k={number}", times=3) for number in range(1, 101)] == [3] * 100
        assert sum(server.admits(f"k={number}") for number in range(1, 101)) == 0
    until(lambda: redis.count("*") == 400, "the counts to be stored")
