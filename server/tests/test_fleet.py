"""Several servers, a store that fails, and stopping."""

import signal

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from program import PATIENCE, rule, rules, until
from protocol import OK, OVER, descriptor, request, standing


def remaining(server, entry):
    return server.ask(descriptor(entry, hits=0)).statuses[0].limit_remaining


def stored(redis):
    return redis.count("*")


@pytest.mark.parametrize("mode", ["eventual", "leased", "strict"])
def test_two_servers_share_one_limit_through_redis(serve, start_redis, mode):
    redis = start_redis()
    text = rules(rule("a", 10, {"mode": mode}))
    first, second = (serve(text, "--store", redis.url, "--node", "process") for _ in "12")
    assert first.admits("a=1", times=9) == 9
    until(lambda: remaining(second, "a=1") == 1, "the second server to know")
    assert second.admits("a=1") == 1
    until(lambda: remaining(first, "a=1") == 0, "the first server to know")
    assert redis.count("edge%3Aa") == 10
    assert [server.admits("a=1", times=5) for server in (first, second)] == [0, 0]


def test_two_servers_share_one_limit_through_shared_memory(serve, tmp_path):
    store = f"shm://{tmp_path}/shm"
    servers = [serve(rules(rule("a", 5, value="/x/*")), "--store", store) for _ in "12"]
    assert [server.admits("a=/x/1", times=3) for server in servers] == [3, 2]


def test_a_prefix_keeps_deployments_apart(serve, start_redis):
    text, store = rules(rule("a", 2, {"mode": "strict"})), ("--store", start_redis().url)
    servers = [serve(text, *store, CACHE_KEY_PREFIX=prefix) for prefix in ["eu-", "us-", "eu-"]]
    assert [server.admits("a=1", times=3) for server in servers] == [2, 2, 0]


def test_answers_go_on_through_a_frozen_redis(serve, start_redis):
    redis = start_redis()
    exact = rule("exact", 5, {"mode": "strict"})
    lenient = rule("lenient", 5, {"mode": "strict", "on_outage": "local"})
    server = serve(rules(rule("a", 5), exact, lenient), "--store", redis.url, timeout="250ms")
    assert server.admits("a=1", times=2) == 2
    until(lambda: stored(redis) == 2, "the counts to be stored")
    with redis.frozen():
        assert server.admits("a=1", times=9) == 3
        assert standing(server.ask("a=2", "exact=1")) == [(OK, 5), (OVER, 0)]
        assert server.admits("lenient=1", times=9) == 5
        assert server.admits(descriptor("own=1", limit=(2, "YEAR")), times=9) == 2
        server.reload(rules(rule("a", 7), rule("new", 2), exact))
        assert [server.admits(it, times=9) for it in ["a=1", "new=1"]] == [1, 2]
        until(lambda: server.metric("tidegate_connected", limiter="edge:a") == 0, "the outage")
        assert server.http("/healthcheck")[0] == 200
    until(lambda: redis.count("edge%3Aa") == 8, "the counts to be stored")
    until(lambda: server.admits("exact=2"), "the outage to end")


def test_it_is_not_ready_until_redis_has_been_reached(serve, start_redis):
    redis = start_redis()
    redis.stop()
    server = serve(rules(rule("a", 5)), "--store", redis.url, timeout="250ms")
    assert server.admits("a=1", times=2) == 2
    assert server.http("/healthcheck") == (503, "the store has not been reached yet")
    health = health_pb2_grpc.HealthStub(server.channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health.NOT_SERVING
    redis.start()
    until(server.is_healthy, "the server to be ready")
    until(lambda: stored(redis) == 2, "the counts to be stored")
    redis.stop()
    until(lambda: server.metric("tidegate_connected") == 0, "the outage")
    assert server.is_healthy()


def test_a_thousand_rules_start_and_stop_on_a_frozen_redis(serve, start_redis):
    redis = start_redis()
    with redis.frozen():
        text = rules(*(rule(f"k{number}", 2) for number in range(1000)))
        server = serve(text, "--store", redis.url, "--drain", "0s", timeout="250ms")
        assert server.admits("k0=1", "k999=1", times=3) == 2
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
    assert "unsent" in server.log()


def test_sigterm_fails_the_health_check_while_answers_go_on(serve):
    server = serve(rules(rule("a", 2)), "--drain", "1h")
    health = health_pb2_grpc.HealthStub(server.channel)
    watched = health.Watch(health_pb2.HealthCheckRequest(), timeout=PATIENCE)
    assert next(watched).status == health_pb2.HealthCheckResponse.SERVING
    server.process.send_signal(signal.SIGHUP)
    server.process.terminate()
    assert next(watched).status == health_pb2.HealthCheckResponse.NOT_SERVING
    assert server.http("/healthcheck")[0] == 503
    assert server.admits("a=1", times=3, channel=server.connect()) == 2
    server.process.send_signal(signal.SIGINT)
    assert list(watched) == []
    assert server.process.wait(PATIENCE) == 0


def test_sigterm_finishes_open_calls_and_flushes(serve, start_redis):
    redis = start_redis()
    text = rules(rule("a", 1000), rule("exact", 5, {"mode": "strict"}))
    server = serve(text, "--store", redis.url, "--drain", "0s", "--sync-interval", "1h")
    with redis.frozen():
        assert sum(server.admits(f"a={number}") for number in range(50)) == 50
        waiting = server.method().future(request("exact=1"), timeout=PATIENCE)
        # Calls on one connection arrive in order, so the open one has arrived by this answer.
        assert server.admits("a=last") == 1
        server.after(server.process.terminate, "stopping")
    assert waiting.result().overall_code == OK
    assert server.process.wait(PATIENCE) == 0
    assert stored(redis) == 52
