"""An xDS control plane for rate limit rules, with one snapshot for every node."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.protobuf import json_format, message_factory
from program import until
from protocol import compile_protos

ADS = "envoy.service.discovery.v3.AggregatedDiscoveryService"
CONFIG = "ratelimit.config.ratelimit.v3.RateLimitConfig"
TYPE_URL = f"type.googleapis.com/{CONFIG}"

POOL = compile_protos(
    "envoy/service/discovery/v3/ads.proto", "api/ratelimit/config/ratelimit/v3/rls_conf.proto"
)
Config, DiscoveryRequest, DiscoveryResponse = (
    message_factory.GetMessageClass(POOL.FindMessageTypeByName(name))
    for name in [
        CONFIG,
        "envoy.service.discovery.v3.DiscoveryRequest",
        "envoy.service.discovery.v3.DiscoveryResponse",
    ]
)


def resource(*descriptors, domain="edge"):
    """Each descriptor is what `rule` returns."""

    def as_protobuf(given):
        converted = {
            **given,
            "descriptors": [as_protobuf(it) for it in given.get("descriptors", [])],
        }
        if isinstance(unit := given.get("rate_limit", {}).get("unit"), str):
            converted["rate_limit"] = {**given["rate_limit"], "unit": unit.upper()}
        return converted

    fields = as_protobuf({"name": f"for-{domain}", "domain": domain, "descriptors": descriptors})
    return {
        "type_url": TYPE_URL,
        "value": json_format.ParseDict(fields, Config()).SerializeToString(),
    }


class ControlPlane:
    def __init__(self, port=0, credentials=None):
        self.repeats_what_is_rejected = False
        self.requests, self.headers = [], {}
        self._snapshot, self._streams = None, []
        handler = grpc.stream_stream_rpc_method_handler(
            self._stream, DiscoveryRequest.FromString, DiscoveryResponse.SerializeToString
        )
        handlers = grpc.method_handlers_generic_handler(ADS, {"StreamAggregatedResources": handler})
        self._server = grpc.server(ThreadPoolExecutor(4), [handlers])
        if credentials:
            self.port = self._server.add_secure_port(f"127.0.0.1:{port}", credentials)
        else:
            self.port = self._server.add_insecure_port(f"127.0.0.1:{port}")
        self._server.start()
        self.env = {
            "CONFIG_TYPE": "GRPC_XDS_SOTW",
            "CONFIG_GRPC_XDS_SERVER_URL": f"127.0.0.1:{self.port}",
        }

    def _stream(self, requests, context):
        self.headers = dict(context.invocation_metadata())
        events = queue.SimpleQueue()
        self._streams.append(events)

        def read():
            try:
                for request in requests:
                    self.requests.append(request)
                    events.put(request)
            except grpc.RpcError:
                pass
            events.put("ended")

        threading.Thread(target=read, daemon=True).start()
        waiting = None
        while (event := events.get()) != "ended":
            waiting, snapshot = waiting if event == "changed" else event, self._snapshot
            if not (waiting and snapshot) or snapshot.version_info == waiting.version_info:
                continue
            # go-control-plane repeats it.
            if snapshot.nonce != waiting.response_nonce or self.repeats_what_is_rejected:
                waiting = None
                yield snapshot

    def publish(self, version, *resources):
        """Returns the client's answer to it."""
        nonce = f"nonce-{version}"
        self._snapshot = DiscoveryResponse(
            version_info=version, resources=resources, type_url=TYPE_URL, nonce=nonce
        )
        for events in self._streams:
            events.put("changed")
        return until(lambda: self.answers_to(version), f"an answer to version {version}")[0]

    def answers_to(self, version):
        return [it for it in self.requests if it.response_nonce == f"nonce-{version}"]

    def stop(self):
        self._server.stop(None).wait()
