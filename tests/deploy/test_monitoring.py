"""A real Prometheus scrapes a fleet, and answers the dashboard and the autoscalers."""

import contextlib
import json
import re
import subprocess

import httpx
import pytest
import yaml

from tests.deploy import compose
from tests.deploy.kubernetes import CHART
from tests.deploy.tools import ROOT, need
from tests.support.client import Client, eventually
from tests.support.requests import chat, letters, picture
from tests.support.stack import Fleet, reserve_port

MONITORING = ROOT / "deploy/monitoring"


def read_yaml(path):
    return yaml.safe_load(path.read_text())


@contextlib.contextmanager
def run_prometheus(ports, folder):
    """With the shipped configuration, but for how it finds its targets and how often it asks."""
    config = read_yaml(MONITORING / "prometheus.yaml")
    config["global"]["scrape_interval"] = "500ms"
    [job] = config["scrape_configs"]
    del job["dns_sd_configs"]
    job["static_configs"] = [
        {"targets": [f"127.0.0.1:{port}"], "labels": {"namespace": "test", "pod": name}}
        for name, port in ports.items()
    ]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    port, holder = reserve_port()
    command = ["prometheus", f"--web.listen-address=127.0.0.1:{port}"]
    with holder, subprocess.Popen(command, cwd=folder) as process:

        def query(expression):
            assert process.poll() is None
            url = f"http://127.0.0.1:{port}/api/v1/query"
            try:
                answer = httpx.get(url, params={"query": expression}, trust_env=False)
            except httpx.TransportError:
                return []
            assert answer.status_code in (200, 503), answer.text
            return answer.json()["data"]["result"] if answer.is_success else []

        try:
            yield query
        finally:
            process.kill()


@pytest.fixture(scope="module")
def query(tiny_vlm, tmp_path_factory):
    need("prometheus")
    kinds = {"gateway": "gateway", "encoder": "e", "prefill": "p", "decode": "d"}
    reserved = {name: reserve_port() for name in kinds}
    ports = {name: port for name, (port, _) in reserved.items()}
    with Fleet(tiny_vlm) as fleet, run_prometheus(ports, tmp_path_factory.mktemp("db")) as query:
        services = [fleet.start(kind, metrics_port=ports[name]) for name, kind in kinds.items()]
        client = Client(f"http://{services[0].address}")
        for service in services:
            service.wait()
        # A rate needs a sample from before the traffic, and a stage has none until a request ends.
        for seed in range(2):
            client.ask(chat(picture(seed), letters(seed, 200)))
            steps = "count(epd:stage_steps_total > 0) == 3"
            scraped = f"{steps} and sum(epd:e2e_request_latency_seconds_count) == {seed + 1}"
            eventually(lambda scraped=scraped: query(scraped), "Prometheus scrapes all", 120)
        yield query


def test_every_panel_has_data_for_its_legend(query):
    dashboard = json.loads((MONITORING / "dashboard.json").read_text())
    targets = [target for panel in dashboard["panels"] for target in panel.get("targets", ())]
    assert len(targets) > 20
    for target in targets:
        expression = target["expr"].replace("$model", "tiny").replace("$__rate_interval", "10m")

        def numbers(expression=expression):
            return [series for series in query(expression) if series["value"][1] != "NaN"]

        for series in eventually(numbers, expression):
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= series["metric"].keys()

    [models] = (
        item["query"] for item in dashboard["templating"]["list"] if item["name"] == "model"
    )
    metric, label = re.fullmatch(r"label_values\((.+), (\w+)\)", models).groups()
    assert {series["metric"][label] for series in query(metric)} == {"tiny"}


@pytest.mark.parametrize("role", compose.WORKERS)
def test_the_adapters_rule_gives_each_autoscaler_its_own_pods_metrics(query, role):
    [rule] = read_yaml(CHART.parent / "prometheus-adapter.yaml")["rules"]["custom"]
    pattern, replacement = rule["name"]["matches"], rule["name"]["as"].replace("${1}", r"\1")
    names = {series["metric"]["__name__"] for series in query(rule["seriesQuery"])}
    known = {re.sub(pattern, replacement, name): name for name in names}

    targets = read_yaml(CHART / "values.yaml")[role]["autoscaling"]["targets"]
    assert targets
    for target in targets:
        fields = {"Series": known[target], "LabelMatchers": f'pod="{role}"', "GroupBy": "pod"}
        expression = rule["metricsQuery"]
        for field, value in fields.items():
            expression = expression.replace(f"<<.{field}>>", value)
        assert [series["metric"] for series in query(expression)] == [{"pod": role}]


def test_prometheus_looks_for_composes_services_at_their_metrics_port():
    [job] = read_yaml(MONITORING / "prometheus.yaml")["scrape_configs"]
    [discovery] = job["dns_sd_configs"]
    ports = {
        name: int(port)
        for name, service in compose.resolve().items()
        if (port := compose.variables_of(service).get("EPD_METRICS_PORT"))
    }
    assert ports == dict.fromkeys(discovery["names"], discovery["port"])
