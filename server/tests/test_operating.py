"""The `tidegate` program on a server's rules, by the names and keys that the manual gives."""

import json

import pytest
from program import rule, rules, run, until
from protocol import OK, OVER, descriptor, standing

RULES = [
    rule("ip", 2),
    rule("path", 2, value="/export"),
    rule("tenant", descriptors=[rule("user", 2)]),
]


@pytest.fixture(params=["redis", "shm"])
def store(request, start_redis, tmp_path):
    return ("--store", start_redis().url if request.param == "redis" else f"shm://{tmp_path}/shm")


@pytest.fixture
def server(serve, store):
    return serve(rules(*RULES), *store, "--reveal-keys")


@pytest.fixture
def tidegate(store):
    def tidegate(*arguments):
        done = run("tidegate", *arguments, *store, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return tidegate


def wait_for_limit(server, entry, limit):
    def has_it():
        [status] = server.ask(descriptor(entry, hits=0)).statuses
        return status.current_limit.requests_per_unit == limit

    until(has_it, f"a limit of {limit}")


def test_status_and_reset_take_each_kind_of_key(server, tidegate):
    own = descriptor("tenant=acme", "job=7", limit=(2, "YEAR"))
    for asked, name, key in [
        ("ip=192.0.2.1", "edge:ip", "192.0.2.1"),
        ("path=/export", "edge:path=/export", "all"),
        (descriptor("tenant=a,b", "user=alice"), "edge:tenant,user", "a%2Cb,alice"),
        (own, "edge@year", "tenant=acme,job=7"),
    ]:
        assert server.admits(asked, times=3) == 2
        until(lambda name=name, key=key: tidegate("status", key, "--name", name)["limited"], name)
        limiters = tidegate("status", key)["limiters"]
        assert [it["name"] for it in limiters if it["limited"]] == [name]
        tidegate("reset", key, "--name", name)
        until(lambda asked=asked: server.admits(asked), "the reset")


def test_top_shows_who_is_refused_and_by_which_rule(server, tidegate):
    assert server.admits("ip=192.0.2.1", times=9) == 2
    assert server.admits("ip=192.0.2.2", descriptor("tenant=a", "user=b"), hits=3) == 0
    assert server.admits("unknown=1", "path=/export", times=5) == 2

    def top():
        return [(it["name"], it["key"], it["refused"]) for it in tidegate("top")["keys"]]

    until(lambda: top()[:1] == [("edge:ip", "192.0.2.1", 7)], "the refusals to be reported")
    until(lambda: "edge:path=/export" in [name for name, *_ in top()], "the other rule")
    assert server.metric("tidegate_refused_total", limiter="edge:ip", reason="over_limit") == 7


def test_a_block_refuses_the_request_and_charges_no_descriptor(server, tidegate):
    tidegate("block", "192.0.2.1", "--name", "edge:ip", "--for", "1h")
    until(lambda: not server.admits(descriptor("ip=192.0.2.1", hits=0)), "the block")
    response = server.ask("path=/export", "ip=192.0.2.1")
    assert (response.overall_code, standing(response)) == (OVER, [(OK, 2), (OVER, 0)])
    assert 3000 < response.statuses[1].duration_until_reset.seconds <= 3600
    assert server.admits(descriptor("ip=192.0.2.1", limit=(9, "YEAR"))) == 0
    assert server.admits("ip=192.0.2.2") == 1
    tidegate("unset", "192.0.2.1", "--name", "edge:ip")
    until(lambda: server.admits("ip=192.0.2.1"), "the block to be lifted")


def test_a_network_is_blocked_and_an_address_in_it_is_exempt(server, tidegate):
    tidegate("block", "192.0.2.0/24", "--all")
    tidegate("exempt", "192.0.2.5", "--name", "edge:ip")
    until(lambda: server.admits(descriptor("ip=192.0.2.5", hits=3)), "the exemption")
    assert [server.admits(f"ip=192.0.{it}", times=9) for it in ("2.1", "2.5", "3.1")] == [0, 9, 2]
    response = server.ask("ip=192.0.2.5")
    assert response.overall_code == OK and not response.statuses[0].HasField("current_limit")


def test_override_and_set_outlast_a_reload(server, tidegate):
    tidegate("override", "vip", "--name", "edge:ip", "--rate", "7/365 days")
    tidegate("set", "--name", "edge:ip", "--rate", "4/365 days")
    wait_for_limit(server, "ip=vip", 7)
    wait_for_limit(server, "ip=other", 4)
    server.reload(rules(rule("ip", 3)))
    assert [server.admits(it, times=9) for it in ["ip=vip", "ip=other"]] == [7, 4]
    tidegate("unset", "--name", "edge:ip")
    wait_for_limit(server, "ip=other", 3)


def test_a_dry_run_lets_a_rules_refusals_through(server, tidegate):
    assert server.admits("ip=a", times=3) == 2
    tidegate("set", "--name", "edge:ip", "--dry-run", "on")
    until(lambda: server.admits("ip=a"), "the dry run")
    assert server.admits("ip=a", "path=/export", times=3) == 2
    assert server.metric("tidegate_server_hits_total", limiter="edge:ip", outcome="shadow") > 0
