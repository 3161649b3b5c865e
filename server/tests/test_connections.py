"""Connections that stall, say nothing or grow old. HTTP/2 is written by hand, to see its frames."""

import contextlib
import os
import resource
import signal
import socket
import struct
import time
from pathlib import Path

import pytest
from program import PATIENCE, rule, rules, until
from protocol import OK, SERVICE, Response, request

DATA, HEADERS, RESET, SETTINGS, GOAWAY = 0, 1, 3, 4, 7
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
TEXT = rules(rule("a", 1_000_000), rule("exact", 5, {"mode": "strict"}))


@pytest.fixture
def dial(running):
    def dial(address, first_bytes=b""):
        host, port = address.split(":")
        connection = running.enter_context(socket.create_connection((host, port), PATIENCE))
        connection.sendall(first_bytes)
        return connection

    return dial


def frame(kind, stream, body=b"", flags=0):
    return len(body).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + body


def call(stream, entry="a=1"):
    """The first call puts its headers in HPACK's table, for the later ones."""
    added = [(1, "localhost"), (4, f"/{SERVICE}/ShouldRateLimit"), (31, "application/grpc")]
    literal = b"".join(bytes([0x40 | name, len(value)]) + value.encode() for name, value in added)
    headers = b"\x83\x86" + (literal if stream == 1 else b"\xc0\xbf\xbe")
    message = request(entry).SerializeToString()
    body = struct.pack(">BI", 0, len(message)) + message
    return frame(HEADERS, stream, headers, flags=4) + frame(DATA, stream, body, flags=1)


class Connection:
    def __init__(self, dial, server):
        self.socket = dial(server.grpc_address, PREFACE + frame(SETTINGS, 0) + call(1))
        self._reader = self.socket.makefile("rb")
        assert self.answer(1) == OK

    def read_until(self, wanted_kind, wanted_stream):
        while head := self._reader.read(9):
            kind, _, stream = struct.unpack(">BBI", head[3:])
            body = self._reader.read(int.from_bytes(head[:3]))
            if (kind, stream) == (wanted_kind, wanted_stream):
                return body
        raise ConnectionError("the server closed the connection")

    def answer(self, stream):
        return Response.FromString(self.read_until(DATA, stream)[5:]).overall_code


@pytest.mark.parametrize("timeouts", [30, 1500])
def test_calls_that_time_out_in_a_stall_leave_the_connection_open(serve, dial, timeouts):
    server = serve(TEXT, "--store", "memory://")
    connection, streams = Connection(dial, server), range(3, 3 + 2 * timeouts, 2)
    server.process.send_signal(signal.SIGSTOP)
    os.waitpid(server.process.pid, os.WUNTRACED)
    cancelled = b"".join(call(it) + frame(RESET, it, (8).to_bytes(4)) for it in streams)
    connection.socket.sendall(cancelled + call(streams.stop))
    server.process.send_signal(signal.SIGCONT)
    assert connection.answer(streams.stop) == OK
    connection.socket.sendall(call(streams.stop + 2))
    assert connection.answer(streams.stop + 2) == OK


def test_an_old_connection_is_told_to_go_and_finishes_its_calls(serve, start_redis, dial):
    redis = start_redis()
    server = serve(TEXT, "--store", redis.url, GRPC_MAX_CONNECTION_AGE="1.5s")
    started = time.monotonic()
    connection = Connection(dial, server)
    with redis.frozen():
        connection.socket.sendall(call(3, "exact=1"))
        connection.read_until(GOAWAY, 0)
        assert time.monotonic() - started > 1.3
    assert connection.answer(3) == OK


def test_an_old_connection_is_closed_after_its_grace(serve, dial):
    env = {"GRPC_MAX_CONNECTION_AGE": "3s", "GRPC_MAX_CONNECTION_AGE_GRACE": "10ms"}
    connection = Connection(dial, serve(TEXT, "--store", "memory://", **env))
    with pytest.raises(ConnectionError):
        connection.answer(3)


def wait_until_closed(connection):
    with contextlib.suppress(ConnectionResetError):
        while connection.recv(4096):
            pass


def test_connections_that_send_no_request_are_closed(serve, dial, authority):
    certificate, key = authority.issue("server")
    tls = {"GRPC_SERVER_TLS_CERT": certificate, "GRPC_SERVER_TLS_KEY": key}
    secure = serve(rules(), GRPC_SERVER_USE_TLS="true", **tls)
    server = serve(TEXT, "--store", "memory://", USE_PROMETHEUS="1", PROMETHEUS_ADDR="127.0.0.1:0")
    idle = Connection(dial, server)
    silent = [
        dial(secure.grpc_address),
        dial(server.grpc_address),
        dial(server.grpc_address, PREFACE[:10]),
        dial(server.grpc_address, PREFACE + frame(SETTINGS, 0)),
        dial(server.http_address),
        dial(server.http_address, b"GET /health"),
        dial(server.http_address, b"POST /json HTTP/1.1\r\nContent-Length: 9\r\n\r\n{"),
        dial(server.prometheus_address),
    ]
    for connection in silent:
        wait_until_closed(connection)
    idle.socket.sendall(call(3))
    assert idle.answer(3) == OK


def cpu_seconds(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rsplit(") ", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def test_with_no_descriptors_left_it_does_not_spin_and_soon_answers(serve, dial):
    server = serve(TEXT, "--store", "memory://")
    working = Connection(dial, server)
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (64, 64))
    used, started = cpu_seconds(server.process), time.monotonic()
    silent = [dial(server.grpc_address) for _ in range(200)]
    until(lambda: "cannot accept a connection" in server.log(), "the shortage")
    assert server.http("/healthcheck") == (200, "OK")
    wait_until_closed(silent[100])
    assert cpu_seconds(server.process) - used < (time.monotonic() - started) / 2
    working.socket.sendall(call(3))
    assert working.answer(3) == OK
    assert server.log().count("cannot accept") <= 2
