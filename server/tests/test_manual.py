"""The manual's examples for the service, with the test's own ports and Redis."""

import re
import shlex
from pathlib import Path

import pytest
from program import run, until
from protocol import ROOT

GUIDE = (ROOT / "docs/guides/use-envoy.md").read_text()
PAGE = (ROOT / "docs/reference/server.md").read_text()
BLOCKS = re.findall(r"^```\w+\n(.*?)^```", GUIDE + PAGE, re.MULTILINE | re.DOTALL)
RULES, FIRST_STEPS, ENVOY, *_, BLOCKING = BLOCKS


def commands(session, redis):
    """The words of each command, and what it is shown to print."""
    for step in session.replace("redis://127.0.0.1", redis.url).split("$ ")[1:]:
        command, shown = step.split("\n", 1)
        yield shlex.split(command), shown


@pytest.fixture(autouse=True)
def folder_with_the_rules(tmp_path, monkeypatch):
    (tmp_path / "rules.yaml").write_text(RULES)
    monkeypatch.chdir(tmp_path)


def test_the_first_steps(launch, start_redis):
    steps = commands(FIRST_STEPS + BLOCKING, start_redis())
    (check, listed), (start, _), (curl, shown), (block, _) = steps
    assert run(*check).stdout == listed
    server = launch(*start[1:-1], GRPC_PORT="0", PORT="0")
    assert curl[:-1] == ["curl", "-s", "127.0.0.1:8080/json", "-d"]
    status, body = server.http("/json", curl[-1])
    assert (status, re.sub(r'"\d+s"', '"42s"', body)) == (200, shown.strip())
    until(lambda: run(*block).returncode == 0, "the store to know the rule")
    until(
        lambda: (
            server.ask("remote_address=192.0.2.1").statuses[0].duration_until_reset.seconds > 60
        ),
        "the block",
    )


def test_envoys_configuration(launch, start_redis, start_envoy):
    store = ("--store", start_redis().url)
    Path("rules.yaml").write_text(
        RULES.replace("minute, requests_per_unit: 100", "year, requests_per_unit: 3")
    )
    envoy = start_envoy(launch("--config", "rules.yaml", *store, GRPC_PORT="0", PORT="0"), ENVOY)
    forged = [{"X-Forwarded-For": f"192.0.2.{number}"} for number in range(5)]
    assert [envoy.get("/", headers) for headers in forged] == [200] * 3 + [429] * 2


def test_every_variable_that_is_read_is_on_the_page():
    settings = ROOT / "server/src/settings"
    source = "".join(it.read_text() for it in settings.iterdir() if it.stem != "environment")
    read = set(re.findall(r'"((?:[A-Z]+_)+[A-Z]+)"', source)) - {"LIMIT_REQUEST"}
    assert len(read) > 45
    assert [name for name in read if f"{name}`" not in PAGE] == []
