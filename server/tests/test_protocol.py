"""The optional parts of a response, bad requests, and the services beside the main one."""

import json

import grpc
import pytest
from google.protobuf import descriptor_pool, json_format
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from program import PATIENCE, rule, rules
from protocol import METHOD, OK, SERVICE, Response, descriptor, request


def headers(listed):
    return {header.key: int(header.value) for header in listed}


def test_a_response_has_no_extras_unless_they_are_asked_for(serve):
    response = serve(rules(rule("a", 5, metadata={"x": 1}))).ask("a=1")
    assert [field.name for field, _ in response.ListFields()] == ["overall_code", "statuses"]


def test_headers_describe_the_tightest_limit(serve):
    server = serve(
        rules(rule("a", 9), rule("b", 1), rule("c", 3)),
        LIMIT_RESPONSE_HEADERS_ENABLED="true",
        LIMIT_REMAINING_HEADER="X-Left",
        LIMIT_REQUEST_HEADERS_ENABLED="true",
        LIMIT_REQUEST_LIMIT_HEADER="X-Most",
    )
    response = server.ask("a=1", "b=1", "c=1")
    reset = {"RateLimit-Reset": response.statuses[1].duration_until_reset.seconds}
    assert headers(response.response_headers_to_add) == {"RateLimit-Limit": 1, "X-Left": 0, **reset}
    forwarded = {"X-Most": 1, "RateLimit-Remaining": 0, **reset}
    assert headers(response.request_headers_to_add) == forwarded
    refusal = server.ask(descriptor("a=1", hits=9), "c=1")
    assert headers(refusal.response_headers_to_add)["RateLimit-Limit"] == 9
    assert not server.ask("unknown=1").response_headers_to_add


def test_metadata_comes_from_the_rules_that_passed(serve):
    first = rule("a", 1, quota_mode=True, metadata={"to": "a", "tags": {"a": [1, True, None]}})
    second = rule("b", 5, quota_mode=True, metadata={"to": "b", "tags": {"b": 2.5}})
    server = serve(rules(first, second), RESPONSE_DYNAMIC_METADATA="true")

    def metadata():
        response = server.ask("a=1", descriptor("b=x", hits=2), hits=1)
        return json_format.MessageToDict(response)["dynamicMetadata"]

    assert metadata() == {
        "domain": "edge",
        "descriptors": [{"entries": ["a=1"]}, {"entries": ["b=x"], "hitsAddend": 2}],
        "hitsAddend": 1,
        "metadata": {"to": "a", "tags": {"a": [1, True, None], "b": 2.5}},
    }
    assert metadata()["metadata"] == second["metadata"]


def test_a_bad_request_is_refused_with_its_cause_and_charges_nothing(serve):
    server = serve(rules(rule("a", 300)))
    for bad, cause in [
        (request("a=1", domain=""), "no domain"),
        (request(), "1 to 256 descriptors, not 0"),
        (request(*["a=1"] * 257), "1 to 256 descriptors, not 257"),
        (request("a=1", descriptor("a=1", limit=(5, 0))), "descriptors[1] has no known unit"),
        (request("a=1", descriptor("a=1", limit=(5, 99))), "descriptors[1] has no known unit"),
        (request(descriptor(limit=(5, "DAY"))), "no entries"),
        (request("a=1", descriptor("a=2", hits=2**63, refund=True)), "over the maximum"),
        (request("a=1", "b=" + "x" * 2**20), "1048576 bytes"),
    ]:
        with pytest.raises(grpc.RpcError) as error:
            server.method()(bad, timeout=PATIENCE)
        assert cause in error.value.details()
        assert error.value.code().name in ("INVALID_ARGUMENT", "OUT_OF_RANGE")
    assert server.ask(*["a=1"] * 256).statuses[-1].limit_remaining == 44


def test_health(serve):
    server = serve(rules())
    check = health_pb2_grpc.HealthStub(server.channel).Check
    for name in ["", "ratelimit", SERVICE]:
        answer = check(health_pb2.HealthCheckRequest(service=name), timeout=PATIENCE)
        assert answer.status == answer.SERVING
    assert server.http("/healthcheck") == (200, "OK")


def assert_part_of(ours, envoys):
    assert ours.full_name == envoys.full_name
    for field in ours.fields:
        theirs = envoys.fields_by_name[field.name]
        shapes = [(it.number, it.type, it.is_repeated, it.json_name) for it in (field, theirs)]
        assert shapes[0] == shapes[1], field.full_name
        if field.enum_type:
            values = [{v.name: v.number for v in it.enum_type.values} for it in (field, theirs)]
            assert values[0] == values[1]
        if field.message_type and field.message_type.full_name.startswith("envoy"):
            assert_part_of(field.message_type, theirs.message_type)
        elif field.message_type:
            assert field.message_type.full_name == theirs.message_type.full_name
    unused = {"quota", "raw_body", "raw_value"}
    assert set(envoys.fields_by_name) - set(ours.fields_by_name) <= unused


def test_reflection_describes_envoys_messages(serve):
    database = ProtoReflectionDescriptorDatabase(serve(rules()).channel)
    assert {SERVICE, "grpc.health.v1.Health"} <= set(database.get_services())
    [method] = descriptor_pool.DescriptorPool(database).FindServiceByName(SERVICE).methods
    assert method.full_name == METHOD.full_name
    assert_part_of(method.input_type, METHOD.input_type)
    assert_part_of(method.output_type, METHOD.output_type)


def test_json_is_protobufs_own_mapping_and_shares_the_counts(serve):
    server = serve(rules(rule("a", 10)), RESPONSE_DYNAMIC_METADATA="true")
    asked = request(descriptor("a=é", hits=3), descriptor("b=1", limit=(7, "YEAR")))
    for remaining, options in [(7, {}), (4, {"preserving_proto_field_name": True})]:
        status, body = server.http("/json", json_format.MessageToJson(asked, **options).encode())
        response = json_format.Parse(body, Response())
        assert (status, response.overall_code) == (200, OK)
        assert json.loads(body) == json_format.MessageToDict(response)
        assert response.statuses[0].limit_remaining == remaining
    assert server.admits("a=é", times=5) == 4
    status, body = server.http("/json", json_format.MessageToJson(asked).encode("utf-8-sig"))
    assert (status, json.loads(body)["overallCode"]) == (429, "OVER_LIMIT")


def test_bad_json_is_refused_with_its_cause(serve):
    server = serve(rules())
    for body, cause in [
        ("", "EOF"),
        ('{"domain": "edge"}', "1 to 256 descriptors"),
        ('{"domain": "edge", "descriptor": []}', "descriptor"),
        ('{"domain": "edge", "hitsAddend": -1}', "line 1"),
        ('{"domain": "edge"} {}', "trailing"),
        ('{"descriptors": ' + "[" * 100_000, "line 1"),
    ]:
        status, text = server.http("/json", body)
        assert status == 400 and cause in text, text
    assert server.http("/json", " " * (2**20 + 1))[0] == 413
    assert server.http("/json")[0] == 405


def test_json_can_be_turned_off_or_demand_a_token(serve):
    body = json_format.MessageToJson(request("a=1"))
    off = serve(rules(rule("a", 1)), TIDEGATE_JSON="false")
    guarded = serve(rules(rule("a", 1)), TIDEGATE_JSON_TOKEN="s3cret\n")
    assert off.http("/json", body)[0] == 404
    assert guarded.http("/json", body)[0] == 401
    for given in ["", "Bearer", "Bearer s3cre", "Bearer s3cret2", "Digest s3cret"]:
        assert guarded.http("/json", body, {"Authorization": given})[0] == 401
    assert guarded.http("/json", body, {"Authorization": "bearer s3cret"})[0] == 200
    assert [server.admits("a=1") for server in (off, guarded)] == [1, 0]
    for server in (off, guarded):
        assert [server.http(path)[0] for path in ("/healthcheck", "/metrics")] == [200, 200]


def test_an_unknown_domain_is_logged_sparingly(serve):
    server = serve(rules(rule("a", 1)))
    assert server.admits("unknown=1") + server.admits("a=1", domain="egde", times=20) == 21
    assert server.log().count("no rules have the domain") == server.log().count("`egde`") == 1
    for number in range(50):
        server.ask("a=1", domain=f"{number}\n" + "é" * 10_000)
    assert len(server.log().splitlines()) == 11 and len(server.log()) < 3000
