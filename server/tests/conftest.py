import contextlib
import itertools

import pytest
from certificates import Authority
from control_plane import ControlPlane
from envoy_proxy import Envoy
from program import PROGRAMS, Redis, Server


@pytest.fixture
def running():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def start_redis(tmp_path, running):
    def start(*arguments, **options):
        server = Redis(tmp_path, *arguments, **options)
        running.callback(server.stop)
        return server

    return start


@pytest.fixture
def launch(tmp_path, running):
    """Starts a server with just these arguments and environment variables."""

    def start(*arguments, command=(PROGRAMS / "tidegate-server",), **env):
        server = Server(tmp_path, [*command, *arguments], env)
        running.callback(lambda: print(server.log()))
        running.callback(server.stop)
        server.wait_until_listening()
        return server

    return start


@pytest.fixture
def serve(tmp_path, launch):
    """Starts a server on a file with this text. By default it waits long for a store."""
    numbers = itertools.count()

    def start(text, *arguments, timeout="60s", **env):
        config = tmp_path / f"rules-{next(numbers)}.yaml"
        config.write_text(text)
        ports = ("--grpc", 0, "--http", 0)
        server = launch("--config", config, "--timeout", timeout, *ports, *arguments, **env)
        server.config = config
        return server

    return start


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path / "ours")


@pytest.fixture
def start_control_plane(running):
    def start(**options):
        plane = ControlPlane(**options)
        running.callback(plane.stop)
        return plane

    return start


@pytest.fixture
def start_envoy(tmp_path, running):
    def start(server, manager):
        return running.enter_context(Envoy(tmp_path, server, manager))

    return start
