"""What the compose files resolve to. test_installed.py runs it."""

import re
import tomllib

import pytest

from epd.device.names import named_cards
from tests.deploy import flags
from tests.deploy.compose import (
    WORKERS,
    image_environment,
    image_instructions,
    resolve,
    variables_of,
)
from tests.deploy.tools import ROOT

GPU = ("-f", "compose.yaml", "-f", "compose.gpu.yaml")


def flags_of(service):
    return flags.parse(service["command"], image_environment() | variables_of(service))


def published(services):
    return {
        (name, port["host_ip"], port["published"], port["target"])
        for name, service in services.items()
        for port in service.get("ports", ())
    }


def running(services):
    workers = [services[name] for name in WORKERS if services[name]["deploy"]["replicas"]]
    return workers, [flags_of(worker).get("roles") or worker["command"][0][0] for worker in workers]


def card_of(worker):
    [cards] = worker["deploy"]["resources"]["reservations"]["devices"]
    kind, _, index = flags_of(worker)["device"].partition(":")
    assert kind == "cuda"
    return int(index if cards.get("count") == -1 else cards["device_ids"][int(index or 0)])


def test_only_the_gateway_is_published_and_on_loopback():
    services = resolve()
    assert services.keys() == {"gateway", "redis", *WORKERS}
    assert published(services) == {
        ("gateway", "127.0.0.1", "8000", 8000),
        ("gateway", "127.0.0.1", "50051", 50051),
    }


def test_the_image_is_not_root_and_keeps_its_caches_and_token_in_volumes():
    instructions, environment = image_instructions(), image_environment()
    assert instructions["USER"] == "10001:10001"
    volumes = [volume["target"] for volume in resolve()["decode"]["volumes"]]
    assert instructions["RUN"].endswith(f"--owner epd --group epd {' '.join(volumes)}")
    for name in ("HOME", "HF_HOME", "XDG_CACHE_HOME", "TRITON_CACHE_DIR", "EPD_CLUSTER_TOKEN_FILE"):
        assert environment[name].startswith(tuple(volumes))


def test_settings_come_from_the_environment_and_from_dotenv():
    dotenv = "EPD_PORT=9000\nEPD_BLOCK_SIZE=32\nEPD_MAX_MODEL_LEN=4096\nHF_TOKEN=hub\n"
    services = resolve(dotenv=dotenv, EPD_MODEL="some/model", EPD_API_KEY="key", EPD_ENCODERS="3")
    gateway, decode = flags_of(services["gateway"]), flags_of(services["decode"])
    assert (gateway["model"], gateway["api_key"], gateway["port"]) == ("some/model", ["key"], 8000)
    assert ("gateway", "127.0.0.1", "9000", 8000) in published(services)
    assert (decode["model"], decode["block_size"], decode["port"]) == ("some/model", 32, 50061)
    assert gateway["max_model_len"] == decode["max_model_len"] == 4096
    assert services["encoder"]["deploy"]["replicas"] == 3
    assert flags_of(resolve(EPD_API_SERVER_COUNT="4")["gateway"])["api_server_count"] == 4
    assert {services[name]["environment"]["HF_TOKEN"] for name in ("gateway", *WORKERS)} == {"hub"}


@pytest.mark.parametrize("files", [(), GPU])
def test_prefill_and_decode_can_have_adapters(files):
    services = resolve(*files, EPD_LORA_MODULES='["sql=team/sql", "charts=/adapters/charts"]')
    for name in ("prefill", "decode"):
        adapters = flags_of(services[name])["lora_modules"]
        assert adapters == ["sql=team/sql", "charts=/adapters/charts"]


@pytest.mark.parametrize("files", [(), GPU])
def test_prefill_and_decode_can_have_kv_tiers_with_the_folder_on_one_volume(files):
    asked = {"EPD_KV_HOST_CACHE_BYTES": "4096", "EPD_KV_CACHE_DIR": "/var/cache/epd/kv"}
    plain, tiered = resolve(*files), resolve(*files, EPD_KV_CACHE_DIR_BYTES="8192", **asked)
    for name in ("prefill", "decode"):
        assert flags_of(plain[name])["kv_cache_dir"] is None
        on = flags_of(tiered[name])
        assert (on["kv_host_cache_bytes"], on["kv_cache_dir_bytes"]) == (4096, 8192)
        volumes = [v for v in tiered[name]["volumes"] if on["kv_cache_dir"].startswith(v["target"])]
        assert [volume["source"] for volume in volumes] == ["models"]


@pytest.mark.parametrize("files", [(), GPU])
def test_prefill_and_decode_can_have_ranks_together_or_apart(files):
    def sizes(**variables):
        services = resolve(*files, **variables)
        return [flags_of(services[name])["tensor_parallel_size"] for name in ("prefill", "decode")]

    assert sizes() == [1, 1]
    assert sizes(dotenv="EPD_TENSOR_PARALLEL_SIZE=2") == [2, 2]
    assert sizes(EPD_TENSOR_PARALLEL_SIZE="2", EPD_DECODE_TENSOR_PARALLEL_SIZE="4") == [2, 4]
    assert sizes(EPD_PREFILL_TENSOR_PARALLEL_SIZE="3") == [3, 1]


def test_a_worker_of_several_ranks_gets_its_cards_and_shared_memory_for_nccl():
    services = resolve(*GPU, EPD_TENSOR_PARALLEL_SIZE="2", DECODE_GPU="2,3")
    assert named_cards(flags_of(services["decode"])["device"]) == [2, 3]
    assert services["decode"]["ipc"] == "service:namespaces"
    assert int(services["namespaces"]["shm_size"]) >= 1 << 30


@pytest.mark.parametrize("topology", ["e/p/d", "e/pd", "ep/d", "epd", "p/d", "pd", "auto"])
def test_each_topology_runs_its_workers_and_fits_them_on_one_card(topology):
    services = resolve(*GPU, EPD_TOPOLOGY=topology)
    workers, roles = running(services)
    assert "/".join(roles) == topology

    pools = [worker for worker in workers if worker["command"] != ["encoder"]]
    shares = sum(flags_of(worker)["gpu_memory_utilization"] for worker in pools)
    assert shares == pytest.approx(0.75 if "e" in roles else 0.9)
    for worker in workers:
        assert (worker["image"], card_of(worker)) == (services["gateway"]["image"], 0)
    assert services["gateway"]["build"]["args"]["VARIANT"] == "cuda"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, {"epd": 0}),
        ({"DECODE_GPU": "1"}, {"epd": 1}),
        ({"ENCODER_GPU": "1"}, {"e": 1, "pd": 0}),
        ({"PREFILL_GPU": "1"}, {"ep": 1, "d": 0}),
        ({"ENCODER_GPU": "0", "PREFILL_GPU": "1", "DECODE_GPU": "2"}, {"e": 0, "p": 1, "d": 2}),
    ],
)
def test_on_gpus_a_role_has_a_process_only_if_it_has_a_card(variables, expected):
    workers, roles = running(resolve(*GPU, **variables))
    assert dict(zip(roles, map(card_of, workers), strict=True)) == expected
    assert {flags_of(worker)["max_model_len"] for worker in workers} == {None}, "so it is fitted"


def test_prefill_and_decode_share_namespaces_that_are_not_the_hosts_and_see_every_card():
    services = resolve(*GPU, EPD_TOPOLOGY="e/p/d")
    assert services["namespaces"]["ipc"] == "shareable"
    for worker in (services["prefill"], services["decode"]):
        assert worker["pid"] == worker["ipc"] == "service:namespaces"
        assert worker["depends_on"].keys() == {"namespaces", "redis"}
        assert worker["deploy"]["resources"]["reservations"]["devices"][0]["count"] == -1
        assert flags_of(worker)["cuda_ipc"]


def test_the_cuda_image_installs_the_extra_that_has_nixl():
    stages = (ROOT / "docker/Dockerfile").read_text().split("\nFROM ")
    [stage] = [stage for stage in stages if stage.startswith("installer AS dependencies-cuda")]
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    [extra] = re.findall(r"--extra (\w+)", stage)
    assert extras[extra][0].startswith("nixl")


def test_the_monitoring_profile_publishes_only_grafana_and_its_files_exist():
    services = resolve("--profile", "monitoring")
    assert published(services) - published(resolve()) == {("grafana", "127.0.0.1", "3000", 3000)}
    volumes = services["grafana"]["volumes"] + services["prometheus"]["volumes"]
    files = {volume["source"] for volume in volumes if volume["type"] == "bind"}
    assert files == {str(path) for path in (ROOT / "deploy/monitoring").iterdir()}
