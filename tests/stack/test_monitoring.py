import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.client import eventually
from tests.support.requests import chat, picture
from tests.support.stack import reserve_port

BODY = chat(picture(1), "What is in this picture?")


def scrape(fleet, url):
    """Samples by name and, after the model and the role, the values of their labels."""
    samples = {}
    for family in text_string_to_metric_families(fleet.http.get(url).text):
        for name, labels, value, *_ in family.samples:
            if name.startswith("epd:"):
                assert labels.pop("model_name") == "tiny"
                del labels["role"]
                samples[" ".join([name.removeprefix("epd:"), *labels.values()])] = value
    return samples


def test_every_service_counts_what_it_did(new_fleet):
    fleet = new_fleet("")
    ports = {kind: reserve_port() for kind in ("e", "p", "d", "gateway")}
    fleet.admit(
        *(fleet.start(kind, metrics_port=ports[kind][0], speculation=False) for kind in "epd")
    )
    gateway = fleet.add_gateway(metrics_port=ports["gateway"][0])
    tokens = gateway.ask(BODY).usage["prompt_tokens"]
    gateway.ask(BODY)
    gateway.refusal(chat("Hello", max_tokens=10**6))
    gateway.assert_drains()

    blocks = -(-(tokens - 1) // 16)
    expected = {
        "e": {
            "encoder_units_total computed": 9,
            "stage_admitted_total vision": 9,
            "queued_units": 0,
        },
        "p": {"computed_tokens_total": tokens - 1, "transfer_bytes_total embedding": 81 * 72 * 4},
        "d": {
            "prefix_cache_queries_total": 2 * tokens,
            "prefix_cache_hits_total": tokens - 1,
            "transfer_bytes_total kv": blocks * 16 * 512,
            "stage_steps_total language": 16,
            "kv_cache_usage_perc": 0,
        },
        "gateway": {
            "prompt_tokens_total": 2 * tokens,
            "prompt_tokens_cached_total": tokens - 1,
            "generation_tokens_total": 16,
            "request_success_total length": 2,
            "request_failure_total InvalidRequest": 1,
            "time_to_first_token_seconds_count": 2,
            "inter_token_latency_seconds_count": 14,
            "request_stage_seconds_count encode": 2,
        },
    }
    for kind, values in expected.items():
        samples = scrape(fleet, f"http://127.0.0.1:{ports[kind][0]}/metrics")
        assert {name: samples[name] for name in values} == values
        assert all(value > 0 for name, value in samples.items() if "compute_seconds" in name)
    assert scrape(gateway, "/metrics")["generation_tokens_total"] == 16


def test_requests_past_max_num_seqs_show_as_waiting(new_fleet, new_gate, background, cold):
    gate, (port, _) = new_gate().shut(), reserve_port()
    fleet = new_fleet("e/p")
    fleet.add("d", prepare=gate, max_num_seqs=2, metrics_port=port)
    bodies = [*(chat(f"Question {n}") for n in range(4)), BODY]
    replies = [background(fleet.ask, body) for body in bodies]

    def gauges():
        samples = scrape(fleet, f"http://127.0.0.1:{port}/metrics")
        return samples["num_requests_running"], samples["num_requests_waiting"]

    eventually(lambda: gauges() == (2, 3))
    gate.open()
    assert [reply.result().bits for reply in replies] == [cold(body).bits for body in bodies]
    assert fleet.counters("decode")["largest_step_sequences"] == 2


@pytest.fixture
def spans(monkeypatch):
    """What an OTLP collector on loopback has received, as (service, span)."""
    received = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
                resource = {a.key: a.value.string_value for a in batch.resource.attributes}
                for scope in batch.scope_spans:
                    received.extend((resource["service.name"], span) for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
        yield received
        server.shutdown()


def test_one_trace_follows_a_request_through_all_four_services(spans, new_fleet):
    fleet = new_fleet()
    trace_id, parent_id = "ab" * 16, "cd" * 8
    headers = {"traceparent": f"00-{trace_id}-{parent_id}-01"}
    fleet.http.post("/v1/chat/completions", json=BODY, headers=headers).raise_for_status()

    def calls():
        ours = [(service, span) for service, span in spans if span.trace_id.hex() == trace_id]
        services = {span.span_id.hex(): service for service, span in ours} | {parent_id: "client"}
        return {
            (services.get(span.parent_span_id.hex()), service, span.name.rpartition("/")[2])
            for service, span in ours
        }

    expected = {
        ("client", "epd-gateway", "completions"),
        ("epd-gateway", "epd-encoder", "Encode"),
        ("epd-gateway", "epd-prefill", "Prefill"),
        ("epd-gateway", "epd-decode", "Decode"),
        ("epd-prefill", "epd-encoder", "PullEmbedding"),
        ("epd-decode", "epd-prefill", "PullBlocks"),
    }
    eventually(lambda: calls() >= expected)
    assert calls() == expected
    assert {span.trace_id.hex() for _, span in spans} == {trace_id}  # and no probe makes one
    assert not any(span.status.code for _, span in spans)


def test_a_request_is_one_json_line_with_its_id(new_fleet):
    fleet = new_fleet("epd", log_format="json")
    reply = fleet.post(BODY).json()
    request_id = reply["id"].removeprefix("chatcmpl-")
    (line,) = eventually(lambda: [x for x in fleet.gateway.log().splitlines() if request_id in x])
    entry = json.loads(line)
    assert (entry["service"], entry["request_id"]) == ("gateway", request_id)
    assert entry["prompt_tokens"] == reply["usage"]["prompt_tokens"]


def test_a_requests_line_has_its_stages_and_workers_even_if_its_client_left(fleet):
    def logged(client_id):
        mark = f'client_id="{client_id}"'
        (line,) = eventually(lambda: [x for x in fleet.gateway.log().splitlines() if mark in x])
        fields = re.findall(r" (\w+)=(\{.*?\})", line)
        return line, {name: json.loads(value) for name, value in fields}

    ids = {stage: [fleet.workers(stage)[0]["id"]] for stage in ("prefill", "decode")}
    ids["encode"] = [fleet.workers("encoder")[0]["id"]]
    route, body = "/v1/chat/completions", chat(picture(1), "What is this?")
    stats = fleet.http.post(route, json=body, headers={"X-Request-ID": "whole"}).json()["stats"]
    _, fields = logged("whole")
    assert fields["workers"] == ids
    assert fields["stage_seconds"] == pytest.approx(stats["seconds"], abs=0.001)

    endless = chat(picture(2), "And this?", stream=True, max_tokens=1500, n=8)
    with fleet.http.stream("POST", route, json=endless, headers={"X-Request-ID": "left"}) as reply:
        next(reply.iter_lines())
    line, fields = logged("left")
    assert ": cancelled," in line
    assert fields["workers"] == ids
    assert fields["stage_seconds"]["encode"] > 0
