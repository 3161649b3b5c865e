"""One configuration runs with limit_req, and again with the name replaced."""

import asyncio
import json
import random
import re
import statistics
from collections import defaultdict

import pytest
from servers import until

ZONES = """
    limit_req_zone $arg_key zone=one:1m rate=1r/m;
    limit_req_zone $arg_other zone=two:1m rate=1r/m;
    add_header X-Status $limit_req_status always;
"""

# The inside of the http block, the paths to request, and the statuses that both must give.
CASES = {
    "defaults": (
        "server { LISTEN; location / { limit_req zone=one; SERVE; } }",
        ["/?key=a", "/?key=a", "/?key=b"],
        [200, 503, 200],
    ),
    "an empty key is exempt": (
        """server { LISTEN; location / { limit_req zone=one; limit_req zone=two; SERVE; } }""",
        ["/", "/", "/?other=a", "/?other=a", "/?key=a", "/?key=a"],
        [200, 200, 200, 503, 200, 503],
    ),
    "the burst is the location's and the count the zone's": (
        """server { LISTEN;
            location /small { limit_req zone=one burst=1 nodelay; SERVE; }
            location /large { limit_req zone=one burst=3 nodelay; SERVE; } }""",
        ["/small?key=a"] * 3 + ["/large?key=a"] * 3 + ["/small?key=a"],
        [200, 200, 503, 200, 200, 503, 503],
    ),
    "several zones charge all or none, and the first to refuse is named": (
        """server { LISTEN; location / {
            limit_req zone=one burst=2 nodelay; limit_req zone=two; SERVE; } }""",
        ["/?key=a&other=a"] * 4
        + [f"/?key=a&other={other}" for other in "bcda"]
        + ["/?key=b&other=d"],
        [200, 503, 503, 503, 200, 200, 503, 503, 200],
    ),
    "a level inherits limits only if it has none": (
        """limit_req zone=one; limit_req_status 429; limit_req_log_level warn;
        server { LISTEN;
            location /inherits { SERVE; }
            location /own { limit_req zone=two; limit_req_status 418; SERVE;
                location /own/inner { limit_req_log_level info; SERVE; } }
            location /if { if ($arg_key) { set $unused 1; } try_files /none =204; } }""",
        ["/inherits?key=a"] * 2
        + ["/own?key=a&other=a", "/own?other=a", "/own/inner?other=a", "/if?key=a"],
        [200, 429, 200, 418, 418, 429],
    ),
    "a dry run counts in the same zone": (
        """server { LISTEN;
            location /dry { limit_req zone=one burst=2; limit_req_dry_run on; SERVE; }
            location /live { limit_req zone=one burst=2; SERVE; } }""",
        ["/dry?key=a"] * 4 + ["/live?key=a"],
        [200, 200, 200, 200, 503],
    ),
    "a delay is logged a level lower, for the zone that delays most": (
        """limit_req_dry_run on; server { LISTEN;
            limit_req zone=one burst=9 delay=2; limit_req zone=two burst=9 delay=1;
            location /notice { limit_req_log_level notice; SERVE; }
            location /info { limit_req_log_level info; SERVE; } }""",
        ["/notice?key=a&other=a"] * 4 + ["/info?key=a&other=b"] * 2,
        [200] * 6,
    ),
    "a request is checked once through redirects": (
        """limit_req zone=one burst=1 nodelay; server { LISTEN;
            location /uri { try_files /none /end$is_args$args; }
            location /named { try_files /none @end; }
            location /page { error_page 503 =403 /end?key=a; SERVE; }
            location /end { SERVE; }
            location @end { SERVE; } }""",
        ["/uri?key=a", "/named?key=a", "/named?key=a", "/page?key=a"],
        [200, 200, 503, 403],
    ),
    "a request that was exempt is checked after a redirect": (
        """server { LISTEN;
            location / { limit_req zone=two; try_files /none @end; }
            location @end { limit_req zone=one; SERVE; } }""",
        ["/?key=a", "/?key=a", "/?key=a&other=a"],
        [200, 503, 200],
    ),
    "a subrequest is checked only if its request was not": (
        """limit_req_zone all zone=all:1m rate=1r/m; server { LISTEN;
            location /checked { limit_req zone=two; auth_request /auth; SERVE; }
            location /unchecked { auth_request /auth; SERVE; }
            location /auth { limit_req zone=all; limit_req_status 403; SERVE; } }""",
        ["/checked?other=a", "/unchecked", "/unchecked"],
        [200, 200, 403],
    ),
    "realip in a location comes first": (
        """limit_req_zone $binary_remote_addr zone=address:1m rate=1r/m;
        server { LISTEN; location / {
            set_real_ip_from 127.0.0.1; limit_req zone=address; SERVE; } }""",
        ["/192.0.2.1", "/192.0.2.2", "/2001:db8::1", "/2001:db8::2", "/192.0.2.1", "/2001:db8::1"],
        [200, 200, 200, 200, 503, 503],
    ),
    "a zone may come after its use": (
        """server { LISTEN; location / { limit_req zone=late; SERVE; } }
        limit_req_zone "a $uri" rate=1r/m zone=late:32k;""",
        ["/a", "/b", "/a"],
        [200, 200, 503],
    ),
}


def outcome(server, paths):
    """Each status with the variable's value, and the log's lines with whole excesses."""
    responses = [server.get(path, {"X-Real-IP": path[1:]}) for path in paths]
    line = r"(\[\w+\]) \S+ \S+ (\w+ing request.*excess: )(\d+\.\d{3})(.*)"
    lines = re.findall(line, server.log())
    return (
        [(response.status, response.getheader("X-Status")) for response in responses],
        [(level, start, round(float(excess)), end) for level, start, excess, end in lines],
    )


@pytest.mark.parametrize("store", ["", "store=REDIS mode=strict timeout=60s"])
@pytest.mark.parametrize("case", CASES)
def test_statuses_the_variable_and_the_log_are_the_same(nginx, start_redis, case, store):
    http, paths, statuses = CASES[case]
    original = ZONES + http
    replaced = original.replace("limit_req", "tidegate_req")
    if store:
        replaced = replaced.replace("1r/m", "1r/m " + store.replace("REDIS", start_redis().url))
    expected = outcome(nginx(original, log_level="info").start(), paths)
    assert [status for status, _ in expected[0]] == statuses
    assert expected[1]
    assert outcome(nginx(replaced, log_level="info").start(), paths) == expected


PERIOD = 2
"""Seconds for each request. nginx has only the real clock, so this is long beside a stall."""

SHAPES = ["", "burst=3", "burst=3 nodelay", "burst=4 delay=2"]
PAIRS = [("burst=2 nodelay", "burst=3"), ("burst=3 delay=1", "burst=2")]


def volleys(seed):
    """Times and sizes. No two times are near a whole number of periods apart."""
    chance, time = random.Random(seed), 0
    for fifth in chance.sample(range(5), 5):
        time += (fifth * PERIOD / 5 - time) % PERIOD + chance.choice([0, 0, PERIOD])
        yield time, chance.randint(1, 4)


async def play(server, location, key, schedule):
    async def request(module, volley):
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        writer.write(f"GET /{module}/{location}?key={key}&v={volley} HTTP/1.0\r\n\r\n".encode())
        await reader.read()
        writer.close()

    async def fire(volley, time, size):
        await asyncio.sleep(time)
        await asyncio.gather(*(request(module, volley) for module in ["limit", "tidegate"] * size))

    await asyncio.gather(*(fire(number, *volley) for number, volley in enumerate(schedule)))


@pytest.mark.parametrize("mode", [None, "eventual", "strict"])
def test_seeded_schedules_get_the_same_statuses_and_delays(nginx, redis, mode):
    store = f"store={redis.url} mode={mode} timeout=60s" if mode else ""
    locations = [(shape,) for shape in SHAPES] + PAIRS
    zones, blocks = [], []
    rate = f"rate={60 // PERIOD}r/m"
    for module, options in [("limit", rate), ("tidegate", f"{rate} {store}")]:
        for number, shapes in enumerate(locations):
            names = [f"{module}{number}-{place}" for place in range(len(shapes))]
            zones += [f"{module}_req_zone $arg_key zone={n}:1m {options};" for n in names]
            uses = [f"{module}_req zone={n} {s};" for n, s in zip(names, shapes, strict=True)]
            blocks.append(f"location /{module}/{number} {{ {' '.join(uses)} SERVE; }}")
    server = nginx(f"""
        {" ".join(zones)}
        log_format seen '["$uri", "$arg_key", "$arg_v", $status, $request_time]';
        server {{ LISTEN; access_log seen.log seen; {" ".join(blocks)} }}""").start()
    for number in range(len(locations)):
        server.get(f"/tidegate/{number}?key=first")

    plays = [(location, key) for location in range(len(locations)) for key in range(4)]
    schedules = {(location, key): list(volleys(10 * location + key)) for location, key in plays}

    async def play_all():
        await asyncio.gather(*(play(server, *it, schedules[it]) for it in plays))

    asyncio.run(play_all())
    sent = 2 * sum(size for schedule in schedules.values() for _, size in schedule)
    until(lambda: server.log("seen.log").count("\n") == sent + len(locations))
    delays = defaultdict(list)
    for uri, key, volley, status, time in map(json.loads, server.log("seen.log").splitlines()):
        assert status in (200, 503)
        if status == 200 and key != "first":
            delays[(*uri.split("/")[1:], key, volley)].append(time)

    compared, gaps = [], []
    for location, key in plays:
        for volley in range(5):
            theirs, ours = (
                sorted(delays[module, str(location), str(key), str(volley)])
                for module in ("limit", "tidegate")
            )
            assert abs(len(theirs) - len(ours)) <= 1, (location, key, volley, theirs, ours)
            compared.append(len(theirs) == len(ours))
            pairs = zip(theirs, ours, strict=False)
            gaps += [abs(a - b) for a, b in pairs if max(a, b) > PERIOD / 10]
    admitted = sum(len(times) for (module, *_), times in delays.items() if module == "limit")
    print(f"{sum(compared)} of {len(compared)} volleys agree; delays differ by {max(gaps):.3f} s")
    assert 0.3 < admitted / (sent / 2) < 0.9 and len(gaps) > 30
    assert statistics.mean(compared) >= 0.9
    assert statistics.median(gaps) < PERIOD / 10 and max(gaps) < 1.5 * PERIOD
