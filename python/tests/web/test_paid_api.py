"""examples/python/api.py under four workers, with a real Redis and a real SQLite file."""

import contextlib
import datetime
import http.client
import json
import os
import sqlite3
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families
from servers import PATIENCE, Redis, WebServer, free_port, until
from test_examples import EXAMPLES, UVICORN


class Api(WebServer):
    def __init__(self, folder, redis):
        self.redis, self.database = redis, folder / "api.db"
        (folder / "metrics").mkdir()
        env = {
            "PYTHONPATH": EXAMPLES,
            "TIDEGATE_STORE": redis.url,
            "PROMETHEUS_MULTIPROC_DIR": str(folder / "metrics"),
        }
        super().__init__(folder, *UVICORN, "--workers", "4", "api:app", env=env)

    def sql(self, statement, *values):
        with contextlib.closing(sqlite3.connect(self.database, timeout=PATIENCE)) as db, db:
            db.execute(statement, values)

    def sign_up(self, plan, billing_day=1, **negotiated):
        """Returns the new customer's name, which is also their API key."""
        name = uuid.uuid4().hex
        row = {"name": name, "api_key": name, "plan": plan, "billing_day": billing_day} | negotiated
        marks = ", ".join("?" * len(row))
        self.sql(f"INSERT INTO customers ({', '.join(row)}) VALUES ({marks})", *row.values())
        return name

    def call(self, customer, path):
        return self.get(path, {"X-API-Key": customer})

    def tokens(self, customer):
        return json.loads(self.call(customer, "/usage")[2])["tokens_a_month"]

    def open(self, method, path, headers, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        connection.request(method, path, body, {"Connection": "close", **headers})
        return connection.getresponse()

    def long_stream(self, customer):
        path = f"/complete?max_tokens=4000&prompt={'a+' * 4000}"
        return self.open("GET", path, {"X-API-Key": customer})

    def log_in(self, user, password):
        body, headers = json.dumps({"password": password}), {"Content-Type": "application/json"}
        with self.open("POST", f"/login/{user}", headers, body) as response:
            return response

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics")[2].decode())
        samples = [it for family in families for it in family.samples if it.name == name]
        return sum(it.value for it in samples if labels.items() <= it.labels.items())


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    folder = tmp_path_factory.mktemp("api")
    with contextlib.ExitStack() as running:
        redis = Redis(folder)
        running.callback(redis.stop)
        server = Api(folder, redis)
        running.callback(lambda: (server.stop(), print(server.log())))
        until(lambda: server.log().count("Application startup complete") == 4, "four workers")
        until(lambda: server.metric("tidegate_nodes", limiter="login") == 4, "four nodes")
        yield server


@pytest.fixture(autouse=True)
def lasting_window(api):
    """Every window in the example ends on a quarter of an hour."""
    until(lambda: time.time() % 900 < 900 - 30, "a window that will outlast the test")


def in_parallel(call, times):
    with ThreadPoolExecutor(20) as clients:
        return list(clients.map(lambda _: call(), range(times)))


def call_until_admitted(call, statuses, admissions):
    """One worker can refuse while another holds credit that it has yet to give back."""

    def has_had_its_limit():
        if statuses.count(200) < admissions:
            statuses.append(call())
        return statuses.count(200) >= admissions

    until(has_had_its_limit, "the unspent credit")


def test_a_plan_and_a_negotiated_rate_change_while_it_runs(api):
    def limits():
        answers = in_parallel(lambda: api.call(customer, "/models"), 12)
        return {(status, headers["X-RateLimit-Limit"]) for status, headers, _ in answers}

    def list_models():
        status, headers, _ = api.call(customer, "/models")
        assert headers["X-RateLimit-Limit"] == "20"
        return status

    customer = api.sign_up("pro", requests_a_minute=20)
    statuses = in_parallel(lambda: api.call(customer, "/models")[0], 100)
    call_until_admitted(list_models, statuses, 20)
    assert statuses.count(200) < 80 and set(statuses) == {200, 429}
    refused = {"name": "tidegate_refused_total", "limiter": "requests", "reason": "over_limit"}
    until(lambda: api.metric(**refused) == statuses.count(429), "every worker's refusals")

    api.sql("UPDATE customers SET requests_a_minute = 200 WHERE name = ?", customer)
    assert limits() == {(200, "200")}
    api.sql("INSERT INTO plans VALUES ('team', 300, NULL, 1, 1, 1)")
    api.sql("UPDATE customers SET plan = 'team', requests_a_minute = NULL WHERE name = ?", customer)
    assert limits() == {(200, "300")}
    assert api.call("made-up", "/models")[0] == api.call("made-up", "/usage")[0] == 401


def test_tokens_are_reserved_and_settled_against_the_minute_and_the_billing_month(api):
    def complete():
        return api.call(customer, "/complete?prompt=a&max_tokens=1")[0]

    tomorrow = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(days=1)
    customer = api.sign_up("pro", tomorrow.day, tokens_a_minute=500, tokens_a_month=1000)
    status, headers, _ = api.call(customer, "/complete?prompt=a&max_tokens=500")
    assert (status, headers["X-RateLimit-Limit"]) == (429, "500")
    assert api.call(customer, "/complete?prompt=a+b+c&max_tokens=400")[::2] == (200, b"c\nb\na\n")
    assert api.call(customer, "/complete?prompt=a&max_tokens=many")[0] == 422
    until(lambda: api.tokens(customer)["used"] == 6, "the unused tokens to go back")
    month = api.tokens(customer)
    assert (month["limit"], month["remaining"]) == (1000, 994) and month["reset_after"] <= 86400

    api.sql("UPDATE customers SET tokens_a_month = 26 WHERE name = ?", customer)
    statuses = in_parallel(complete, 20)
    call_until_admitted(complete, statuses, 10)
    assert statuses.count(200) == 10 and set(statuses) == {200, 429} and complete() == 429
    until(lambda: set(in_parallel(lambda: api.tokens(customer)["remaining"], 8)) == {0})


def test_a_stream_holds_its_place_until_the_client_goes(api):
    customer = api.sign_up("pro", streams=2)
    streams = in_parallel(lambda: api.long_stream(customer), 12)
    assert sorted(stream.status for stream in streams) == [200] * 2 + [429] * 10
    until(lambda: api.tokens(customer)["used"] == 2 * 8000, "unspent credit to go back")
    for stream in streams:
        stream.close()
    until(lambda: api.tokens(customer)["used"] < 2 * 6000, "the unsent tokens to go back")
    short = "/complete?prompt=a&max_tokens=1"
    for _ in range(3):
        until(lambda: api.call(customer, short)[0] == 200, "a place to be free")


def test_five_wrong_passwords_lock_an_account(api):
    for _ in range(2):
        assert [api.log_in("fern", "wrong").status for _ in range(4)] == [401] * 4
        assert api.log_in("fern", "correct horse").status == 200
    guesses = in_parallel(lambda: api.log_in("fern", "wrong").status, 20)
    assert sorted(guesses) == [401] * 5 + [429] * 15

    def is_locked_everywhere():
        answers = in_parallel(lambda: api.log_in("fern", "correct horse"), 12)
        assert {answer.status for answer in answers} == {429}
        return all(0 < int(answer.headers["Retry-After"]) <= 61 for answer in answers)

    until(is_locked_everywhere, "every worker to know of the lockout")


def test_without_redis_plans_hold_and_tokens_are_not_spent(api):
    customer, short = api.sign_up("pro"), "/complete?prompt=a&max_tokens=1"
    with api.redis.frozen():
        assert {api.call(customer, "/models")[0] for _ in range(30)} == {200}
        until(lambda: api.metric("tidegate_connected", limiter="address") == 0, "the outage")
        assert api.call(customer, short)[0] == api.call(customer, "/usage")[0] == 503
        assert api.log_in("moss", "guess").status == 503
    until(lambda: api.call(customer, short)[0] == 200, "the recovery")


def test_its_unit_tests_pass_in_the_sandbox_with_no_redis(tmp_path):
    unreachable = {**os.environ, "TIDEGATE_STORE": f"redis://127.0.0.1:{free_port()}"}
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", f"{EXAMPLES}/test_api.py"]
    done = subprocess.run(command, env=unreachable, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "3 passed" in done.stdout, done.stdout
