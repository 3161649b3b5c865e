"""The `tidegate` program, on a zone by its name."""

import itertools
import json
import re

import pytest
from servers import until

ADDRESSES = ["192.0.2.1", "2001:db8::1:0:0:1"]


class Zone:
    def __init__(self, server, store, tidegate):
        self.server, self._store, self._tidegate = server, store, tidegate
        self._numbers = itertools.count()

    def get(self, address, path="/"):
        return self.server.get(path, {"X-Real-IP": address})

    def admitted(self, count, address, path="/"):
        return self.server.admitted(count, path, {"X-Real-IP": address})

    def run(self, *arguments):
        return self._tidegate(*arguments, "--store", self._store)

    def await_limit(self, limit, path="/"):
        """Returns when a new client has this limit, or for `None` no headers."""
        clients = (f"10.{n >> 16}.{n >> 8 & 255}.{n & 255}" for n in self._numbers)
        until(lambda: self.get(next(clients), path).getheader("X-RateLimit-Limit") == limit)

    def used(self, address):
        status = json.loads(self.run("status", address, "--name", "api", "--json"))
        return status["rates"][0]["used"]


@pytest.fixture(params=["no store", "eventual", "strict"])
def zone(request, nginx, start_redis, tidegate):
    url = None if request.param == "no store" else start_redis().url
    store = f"store={url} mode={request.param} timeout=60s" if url else ""
    server = nginx(f"""
        map $uri $client {{ /exempt ""; default $binary_remote_addr; }}
        tidegate_req_zone $client zone=api:1m rate=1r/h reveal_keys {store};
        tidegate_req_zone $client zone=other:1m rate=1r/h {store};
        tidegate_req_zone $client zone=login:1m rate=1r/h ban=2d,7d {store};
        tidegate_req_status 429;
        tidegate_req_headers on;
        add_header X-Status $tidegate_req_status always;
        server {{ LISTEN; set_real_ip_from 127.0.0.1;
            location / {{ tidegate_req zone=api burst=4 nodelay; SERVE; }}
            location /login {{ tidegate_req zone=login burst=1 nodelay; SERVE; }}
            location /other {{ tidegate_req zone=other burst=9 nodelay; SERVE; }}
            location /delayed {{ tidegate_req zone=api burst=4; SERVE; }}
            location /both {{
                tidegate_req zone=api burst=1; tidegate_req zone=other burst=9; SERVE; }}
            location /small {{ tidegate_req zone=api burst=1 nodelay; SERVE; }} }}""").start()
    zone = Zone(server, url or server.private_store, tidegate)

    def listed():
        return {limiter["name"] for limiter in json.loads(zone.run("list", "--json"))["limiters"]}

    # A worker joins Redis in the background, and a command reaches only the zones that have joined.
    until(lambda: listed() >= {"api", "other", "login"}, "every zone")
    return zone


def test_status_and_reset_find_an_address_that_was_keyed_in_binary(zone):
    for address in ADDRESSES:
        assert zone.admitted(9, address) == 5
        until(lambda address=address: zone.used(address) == 5)
        zone.run("reset", address, "--name", "api")
        until(lambda address=address: zone.get(address).status == 200)


def test_an_ipv4_client_of_an_ipv6_socket_is_the_same_client(zone):
    assert zone.admitted(3, "::ffff:192.0.2.1") + zone.admitted(3, "192.0.2.1") == 5


def test_top_and_status_need_no_name(zone):
    assert (zone.admitted(25, ADDRESSES[0]), zone.admitted(8, ADDRESSES[1])) == (5, 5)

    def top():
        keys = json.loads(zone.run("top", "--json"))["keys"]
        return [(key["name"], key["key"], key["refused"]) for key in keys]

    until(lambda: top() == [("api", ADDRESSES[0], 20), ("api", ADDRESSES[1], 3)])
    assert json.loads(zone.run("status", ADDRESSES[0], "--json"))["limited"]


def test_a_block_has_the_zones_status_and_lasts_through_a_reload(zone):
    for address in ADDRESSES:
        zone.run("block", address, "--name", "api", "--for", "7d")

    def is_blocked(address, path="/"):
        response = zone.get(address, path)
        return response.status == 429 and int(response.getheader("Retry-After")) > 6 * 86400

    until(lambda: all(map(is_blocked, ADDRESSES)))
    zone.server.reload()
    assert is_blocked(ADDRESSES[0], "/small") and is_blocked(ADDRESSES[1], "/both")
    assert zone.get("192.0.2.2").status == 200
    zone.run("unset", ADDRESSES[0], "--name", "api")
    until(lambda: not is_blocked(ADDRESSES[0]))


def test_a_network_is_blocked_and_an_address_in_it_is_exempt(zone):
    zone.run("block", "192.0.2.0/24", "2001:db8::/48", "--all")
    zone.run("exempt", "192.0.2.5", "--all")

    def is_blocked(address):
        """The rate refuses too, but for an hour at most."""
        response = zone.get(address)
        return response.status == 429 and int(response.getheader("Retry-After")) > 12 * 3600

    def is_exempt(path):
        response = zone.get("192.0.2.5", path)
        return response.status == 200 and response.getheader("X-RateLimit-Limit") is None

    until(lambda: all(map(is_blocked, ADDRESSES)))
    # Each zone hears by itself.
    until(lambda: all(map(is_exempt, ["/", "/other", "/login"])))
    # At one request an hour, a delay would outlast the test.
    for path in ("/", "/delayed", "/both", "/login"):
        assert zone.admitted(12, "192.0.2.5", path) == 12
    assert zone.get("192.0.2.5").getheader("X-RateLimit-Limit") is None
    assert zone.get("192.0.3.1").status == 200


def test_a_zone_may_ban(zone):
    assert zone.admitted(3, ADDRESSES[0], "/login") == 2
    assert int(zone.get(ADDRESSES[0], "/login").getheader("Retry-After")) > 86400


def test_an_override_and_a_new_rate_reach_every_location(zone):
    zone.run("override", ADDRESSES[0], "--name", "api", "--rate", "12/hour")
    zone.run("set", "--name", "api", "--rate", "7/hour")
    for path in ("/", "/small"):
        zone.await_limit("7", path)
    assert zone.admitted(20, ADDRESSES[0], "/small") == 12
    assert zone.admitted(20, "192.0.2.2") == zone.admitted(20, "192.0.2.3", "/small") == 7
    zone.run("unset", "--name", "api")
    zone.await_limit("1")
    clients = (f"2001:db8::{number:x}" for number in itertools.count(1))
    until(lambda: zone.admitted(9, next(clients), "/small") == 2)


def test_an_operators_dry_run_lifts_one_zones_refusals_and_delays(zone):
    zone.run("set", "--name", "api", "--dry-run", "on")
    zone.await_limit(None)
    responses = [zone.get(ADDRESSES[0], "/delayed") for _ in range(6)]
    assert [response.status for response in responses] == [200] * 6
    assert responses[-1].getheader("X-Status") == "REJECTED_DRY_RUN"

    assert zone.get(ADDRESSES[0], "/both").status == 200
    with zone.server.send("/both", {"X-Real-IP": ADDRESSES[0]}):
        until(lambda: re.search('delaying request, ex.* by zone "other"', zone.server.log()))
