"""A stand-in for a provider of language models, on loopback. It needs no account.

It answers OpenAI's chat completions and responses and Anthropic's messages, streamed or not, and
limits requests and tokens by token bucket, fixed window or sliding log. A prompt is a token for
each 4 characters. An answer is as long as `max_tokens` allows, or as its header `X-Answer` says.
"""

import collections
import gzip
import json
import math
import threading
import time
from collections.abc import Iterator
from datetime import datetime, timezone
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

KINDS = ("token bucket", "fixed window", "sliding log")


class Counter:
    """One limit, counted in one of the `KINDS`."""

    def __init__(self, kind: str, limit: int, window: float) -> None:
        self.kind, self.limit, self.window = kind, limit, window
        self._used, self._at = 0.0, 0.0
        self._log: collections.deque[tuple[float, int]] = collections.deque()

    def remaining(self, now: float) -> int:
        if self.kind == "token bucket":
            self._used = max(self._used - (now - self._at) * self.limit / self.window, 0)
        elif self.kind == "fixed window" and now // self.window > self._at // self.window:
            self._used = 0
        while self._log and self._log[0][0] + self.window <= now:
            self._used -= self._log.popleft()[1]
        self._at = now
        return int(self.limit - self._used)

    def add(self, cost: int, now: float) -> None:
        self._used += cost
        if self.kind == "sliding log":
            self._log.append((now, cost))

    def reset(self, now: float) -> float:
        """Seconds until all of the limit is back."""
        if self.kind == "token bucket":
            return self._used * self.window / self.limit
        if self.kind == "fixed window":
            return self.window - now % self.window
        return self._log[-1][0] + self.window - now if self._log else 0


class Provider(ThreadingHTTPServer):
    """Serves from a thread until its `with` block ends."""

    request_queue_size = 256

    def __init__(self, kind: str, window: float, **limits: int) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.counters = {name: Counter(kind, limit, window) for name, limit in limits.items()}
        self.served: list[tuple[float, dict[str, int]]] = []
        self.refused = 0
        self.may_end_streams = threading.Event()
        self.may_end_streams.set()
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.may_end_streams.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_: object) -> None:
        """A client may leave at any time."""

    def spend(self, costs: dict[str, int]) -> tuple[bool, dict[str, tuple[int, float]]]:
        """Whether the costs were taken, and what remains of each limit with its reset."""
        with self._lock:
            now, counters = time.time(), self.counters.items()
            fits = all([it.remaining(now) >= costs[name] for name, it in counters])
            for name, counter in counters if fits else ():
                counter.add(costs[name], now)
            return fits, {name: (it.remaining(now), it.reset(now)) for name, it in counters}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Provider

    def log_message(self, *_: object) -> None:
        pass

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = request.get("input") or "".join(it["content"] for it in request["messages"])
        longest = request.get("max_tokens") or request["max_output_tokens"]
        tokens = math.ceil(len(prompt) / 4), int(self.headers.get("X-Answer", longest))
        costs = {"requests": 1, "tokens": sum(tokens)}
        fits, left = self.server.spend(costs)
        self.send_response(200 if fits else 429)
        for name, (remaining, reset) in left.items():
            if self.path.endswith("/messages"):
                instant = datetime.fromtimestamp(math.ceil(time.time() + reset), timezone.utc)
                self.send_header(f"anthropic-ratelimit-{name}-remaining", str(remaining))
                self.send_header(f"anthropic-ratelimit-{name}-reset", instant.isoformat())
            else:
                self.send_header(f"x-ratelimit-remaining-{name}", str(remaining))
                self.send_header(f"x-ratelimit-reset-{name}", f"{reset:.3f}s")
        if not fits:
            self.server.refused += 1
            self.send_header("Retry-After", "1")
            return self.send_json({"error": {"type": "rate_limit_error", "message": "Slow down."}})
        self.server.served.append((time.time(), costs))
        whole, events = answer(self.path, *tokens)
        self.send_events(events) if request.get("stream") else self.send_json(whole)

    def send_json(self, content: Any) -> None:
        body = json.dumps(content).encode()
        if "gzip" in self.headers.get("Accept-Encoding", ""):
            body = gzip.compress(body)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def send_events(self, events: list[Any]) -> None:
        def texts() -> Iterator[str]:
            for event in events:
                name = f"event: {event['type']}\n" if "type" in event else ""
                yield f"{name}data: {json.dumps(event)}\n\n"
                self.server.may_end_streams.wait()
            if self.path.endswith("/completions"):
                yield "data: [DONE]\n\n"
            yield ""

        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for text in texts():
            self.wfile.write(f"{len(text):x}\r\n{text}\r\n".encode())


def answer(path: str, prompt: int, output: int) -> tuple[Any, list[Any]]:
    """The answer as one object, and as a stream's events."""
    usage = {"input_tokens": prompt, "output_tokens": output}
    if path.endswith("/messages"):
        message = {"type": "message", "role": "assistant", "content": [], "usage": usage}
        opening = {**message, "usage": {**usage, "output_tokens": 1}}
        return message, [
            {"type": "message_start", "message": opening},
            {"type": "message_delta", "delta": {}, "usage": {"output_tokens": output}},
            {"type": "message_stop"},
        ]
    if path.endswith("/responses"):
        response = {"object": "response", "output": [], "usage": usage}
        return response, [
            {"type": "response.created", "response": {**response, "usage": None}},
            {"type": "response.completed", "response": response},
        ]
    completion = {"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": output}}
    return completion, [{"choices": [{"delta": {"content": "Hi"}}], "usage": None}, completion]
