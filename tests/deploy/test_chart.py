"""The Helm chart: as Helm, the API server and epd itself each read it."""

import base64
import os
import re
import subprocess
import sys

import pytest

from tests.deploy import flags
from tests.deploy.kubernetes import CHART, api_server, helm, make_certificate, render
from tests.support.client import Client
from tests.support.requests import chat, picture
from tests.support.stack import Fleet

SERVICES = ("gateway", "encoder", "prefill", "decode")
EVERYTHING = {
    **{name: {"autoscaling": {"enabled": True}} for name in SERVICES},
    "gateway": {"autoscaling": {"enabled": True}, "tls": {"existingSecret": "public"}},
    "secrets": {"hfToken": "hub"},
    "tls": {"existingSecret": "certificate"},
    "cache": {"existingClaim": "models"},
    "kvCache": {"hostBytes": 1 << 34, "existingClaim": "kv", "dirBytes": 1 << 40},
    "image": {"pullSecrets": [{"name": "registry"}]},
    "env": [{"name": "OTEL_SERVICE_NAME", "value": "epd"}],
    "volumes": [{"name": "more", "emptyDir": {}}],
    "volumeMounts": [{"name": "more", "mountPath": "/more"}],
    "networkPolicy": {"gatewayFrom": [{"podSelector": {}}]},
}
IPC = {
    "gpu": {"ipc": {"enabled": True, "resourceClaim": "pair"}},
    "decode": {"flags": {"device": "cuda:1"}},
}


def pod_of(objects, name):
    return objects["Deployment", f"epd-{name}"]["spec"]["template"]


def container_of(objects, name):
    [container] = pod_of(objects, name)["spec"]["containers"]
    return container


def secret_of(objects):
    data = objects["Secret", "epd"]["data"]
    return {key: base64.b64decode(value).decode() for key, value in data.items()}


def expand(text, variables):
    return re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], text)


def variables_of(objects, name):
    """As the kubelet resolves them, for a pod at 127.0.0.1."""
    variables, secret = {}, secret_of(objects)
    for item in container_of(objects, name)["env"]:
        assert item["name"] not in variables
        source = item.get("valueFrom", {})
        if reference := source.get("secretKeyRef"):
            if reference["key"] in secret or not reference.get("optional"):
                variables[item["name"]] = secret[reference["key"]]
        elif source:
            assert source == {"fieldRef": {"fieldPath": "status.podIP"}}
            variables[item["name"]] = "127.0.0.1"
        else:
            variables[item["name"]] = expand(item["value"], variables)
    return variables


def flags_of(objects, name):
    return flags.parse(container_of(objects, name)["args"], variables_of(objects, name))


@pytest.mark.parametrize("values", [None, EVERYTHING | {"podMonitor": {"enabled": True}}])
def test_it_lints(values):
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, values=values)


@pytest.mark.parametrize("topology", ["e/p/d", "e/pd", "ep/d", "epd", "p/d", "pd", "auto"])
def test_each_topology_has_its_deployments_with_a_card_a_budget_and_an_autoscaler(topology):
    objects = render(EVERYTHING | {"topology": topology})
    workers = [name for name in SERVICES[1:] if ("Deployment", f"epd-{name}") in objects]
    assert "/".join(flags_of(objects, name).get("roles", name[0]) for name in workers) == topology
    for kind in ("PodDisruptionBudget", "HorizontalPodAutoscaler"):
        names = {name for its_kind, name in objects if its_kind == kind}
        assert names == {f"epd-{name}" for name in ("gateway", *workers)}
    for name in workers:
        assert container_of(objects, name)["resources"]["limits"] == {"nvidia.com/gpu": 1}
        assert "replicas" not in objects["Deployment", f"epd-{name}"]["spec"]
    assert "limits" not in container_of(objects, "gateway")["resources"]


def test_kv_tiers_are_for_prefill_and_decode_alone_and_only_if_asked_for():
    plain, tiered = render(), render({"kvCache": EVERYTHING["kvCache"]})
    for name in ("gateway", "encoder"):
        assert pod_of(tiered, name) == pod_of(plain, name)
    for name in ("prefill", "decode"):
        off, on = flags_of(plain, name), flags_of(tiered, name)
        assert (off["kv_host_cache_bytes"], off["kv_cache_dir"]) == (0, None)
        assert (on["kv_host_cache_bytes"], on["kv_cache_dir_bytes"]) == (1 << 34, 1 << 40)
        mount = {"name": "kv", "mountPath": on["kv_cache_dir"]}
        assert mount in container_of(tiered, name)["volumeMounts"]
        volume = {"name": "kv", "persistentVolumeClaim": {"claimName": "kv"}}
        assert volume in pod_of(tiered, name)["spec"]["volumes"]


def test_several_adapters_reach_prefill_and_decode_whole():
    adapters = ["sql=team/sql", "charts=/adapters/a, b"]
    objects = render({"flags": {"lora-modules": adapters}})
    for name in ("prefill", "decode"):
        assert flags_of(objects, name)["lora_modules"] == adapters


def test_a_worker_gets_a_card_for_each_rank_and_shared_memory_for_nccl():
    size = "tensor-parallel-size"
    objects = render({"flags": {size: 2}, "decode": {"flags": {size: 4}}})
    for name, ranks in (("encoder", 1), ("prefill", 2), ("decode", 4)):
        container, volumes = container_of(objects, name), pod_of(objects, name)["spec"]["volumes"]
        assert flags_of(objects, name).get("tensor_parallel_size", 1) == ranks
        assert container["resources"]["limits"] == {"nvidia.com/gpu": ranks}
        in_memory = [v["name"] for v in volumes if v.get("emptyDir", {}).get("medium") == "Memory"]
        mounts = [m["mountPath"] for m in container["volumeMounts"] if m["name"] in in_memory]
        assert mounts == ["/dev/shm"] * (ranks > 1)


def test_ipc_is_for_prefill_and_decode_alone_and_only_if_asked_for():
    plain, shared = render(), render(IPC)
    for name in SERVICES:
        assert not {"hostPID", "hostIPC", "resourceClaims"} & pod_of(plain, name)["spec"].keys()
    for name in ("gateway", "encoder"):
        assert pod_of(shared, name) == pod_of(plain, name)
    for name, other in (("prefill", "decode"), ("decode", "prefill")):
        pod, resources = pod_of(shared, name)["spec"], container_of(shared, name)["resources"]
        assert pod["hostPID"] and pod["hostIPC"]
        assert pod["resourceClaims"] == [{**resources["claims"][0], "resourceClaimName": "pair"}]
        assert "limits" not in resources
        [wish] = pod["affinity"]["podAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"]
        labels = wish["podAffinityTerm"]["labelSelector"]["matchLabels"]
        assert labels.items() <= pod_of(shared, other)["metadata"]["labels"].items()
    assert [flags_of(shared, name)["device"] for name in SERVICES[2:]] == ["cuda", "cuda:1"]


def test_flags_of_every_type_arrive_and_a_role_overrides_them():
    shared = {
        "kv-cache-memory-bytes": 8_000_000_000,
        "gpu-memory-utilization": 0.85,
        "enable-prefix-caching": True,
        "served-model-name": 'a "name": {{ x }}',
        "limit-mm-per-prompt": {"image": 4},
        "allowed-media-domains": ["a.example", "b.example"],
    }
    objects = render({"flags": shared, "decode": {"flags": {"enable-prefix-caching": False}}})
    gateway, _, prefill, decode = (flags_of(objects, name) for name in SERVICES)
    assert (prefill["enable_prefix_caching"], decode["enable_prefix_caching"]) == (True, False)
    assert (decode["kv_cache_memory_bytes"], decode["gpu_memory_utilization"]) == (8 * 10**9, 0.85)
    assert gateway["served_model_name"] == [shared["served-model-name"]]
    assert gateway["limit_mm_per_prompt"] == '{"image":4}'
    assert list(gateway["allowed_media_domains"]) == ["a.example,b.example"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"topology": "e/d"}, "topology"),
        ({"decode": {"replica": 2}}, "replica"),
        ({"flags": {"api-key": "plain"}}, "the chart sets --api-key itself"),
        ({"redis": {"enabled": False}}, "set secrets.redisUrl"),
        ({"gpu": {"ipc": {"resourceClaim": "pair"}}}, "needs gpu.ipc.enabled"),
        ({"flags": {"decode-tensor-parallel-size": 2}}, "put tensor-parallel-size in"),
    ],
)
def test_a_wrong_value_is_named(values, message):
    with pytest.raises(AssertionError, match=message):
        render(values)


def test_probes_and_policy_use_the_ports_that_the_services_open_and_pods_have_time_to_drain():
    objects = render({"drainTimeoutSeconds": 300})
    among_pods, public, metrics = objects["NetworkPolicy", "epd"]["spec"]["ingress"]
    [peer] = among_pods["from"]
    for name in SERVICES:
        pod, container = pod_of(objects, name), container_of(objects, name)
        given = flags_of(objects, name)
        assert container["startupProbe"]["grpc"]["port"] == given.get("grpc_port", given["port"])
        assert pod["spec"]["terminationGracePeriodSeconds"] > given["drain_timeout_s"] + 5 == 305
        assert pod["spec"]["enableServiceLinks"] is False
        assert peer["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
        assert metrics["ports"] == [{"port": given["metrics_port"]}]
    gateway = flags_of(objects, "gateway")
    assert public == {"ports": [{"port": gateway["port"]}, {"port": gateway["grpc_port"]}]}


def test_only_the_gateway_gets_the_public_certificate():
    objects = render(EVERYTHING)
    for name in SERVICES:
        mounts = {m["name"]: m["mountPath"] for m in container_of(objects, name)["volumeMounts"]}
        volumes = {volume["name"]: volume for volume in pod_of(objects, name)["spec"]["volumes"]}
        assert ("public-tls" in mounts) == ("public-tls" in volumes) == (name == "gateway")
        if name == "gateway":
            assert volumes["public-tls"]["secret"] == {"secretName": "public"}
            assert str(flags_of(objects, name)["ssl_keyfile"]) == f"{mounts['public-tls']}/tls.key"


def test_your_own_redis_gets_a_password_only_if_you_give_one():
    for given in ({}, {"redisPassword": "a/b@c"}):
        secrets = {"redisUrl": "redis://mine", **given}
        objects = render({"redis": {"enabled": False}, "secrets": secrets})
        assert flags_of(objects, "decode")["redis_password"] == given.get("redisPassword")


def test_a_gateway_stays_in_service_while_a_role_has_no_worker():
    gateway = container_of(render(), "gateway")
    assert gateway["readinessProbe"]["tcpSocket"] == gateway["livenessProbe"]["tcpSocket"]


def test_the_pods_settings_serve_a_picture_over_mutual_tls(tiny_vlm, cold, tmp_path):
    values = {"gpu": {"enabled": False}, "tls": {"existingSecret": "certificate"}}
    values |= {"gateway": {"tls": {"existingSecret": "public"}}}
    values |= {"secrets": {"redisPassword": "hush/hush@hush %41"}}
    objects = render(values | {"model": str(tiny_vlm)})
    secret = secret_of(objects)
    for volume in ("tls", "public-tls", "token"):
        (tmp_path / volume).mkdir()
    make_certificate(tmp_path / "tls", "DNS:epd")
    make_certificate(tmp_path / "public-tls", "IP:127.0.0.1")
    (tmp_path / "token/cluster-token").write_text(secret["cluster-token"])

    with Fleet(tiny_vlm, redis=False) as fleet:
        redis = container_of(objects, "redis")["args"]
        fleet.redis.start(*(expand(word, variables_of(objects, "redis")) for word in redis))

        def local(name):
            """Only what differs outside a pod: its mounts, Redis's address and the ports."""
            return {
                key: value.replace("/etc/epd", str(tmp_path)).replace(
                    "epd-redis:6379", f"127.0.0.1:{fleet.redis.port}"
                )
                for key, value in variables_of(objects, name).items()
                if key.startswith("EPD_") and not key.endswith(("_PORT", "EPD_HOST", "EPD_MODEL"))
            }

        started = [
            fleet.start(
                name if name == "gateway" else name[0],
                **{key[4:].lower(): value for key, value in local(name).items()},
            )
            for name in SERVICES
        ]
        for service in started:
            service.wait()
        gateway, *_, decode = started
        body = chat(picture(2), "What is this?")
        url, trusted = f"https://{gateway.address}", tmp_path / "public-tls/ca.crt"
        assert Client(url, secret["api-key"], trusted).ask(body).bits == cold(body).bits
        (keyless := Client(url, None, trusted)).refusal(body, 401)
        check = container_of(objects, "gateway")["startupProbe"]["httpGet"]
        assert check["scheme"] == "HTTPS" and keyless.http.get(check["path"]).is_success
        assert "hush" not in "".join(service.log() for service in started)

        _, *probe, address = container_of(objects, "decode")["livenessProbe"]["exec"]["command"]
        assert address == f"127.0.0.1:{flags_of(objects, 'decode')['port']}"

        def passes(variables):
            command = [sys.executable, *probe, decode.address]
            return subprocess.run(command, env=os.environ | variables).returncode == 0

        assert passes(local("decode"))
        assert not passes(local("decode") | {"EPD_TLS_SERVER_NAME": "other"})


def test_an_api_server_admits_it_as_restricted_and_an_upgrade_keeps_the_secrets(tmp_path):
    with api_server(tmp_path) as (api, kubeconfig):
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        namespace = {"metadata": {"name": "test", "labels": labels}}
        api.post("/api/v1/namespaces", json=namespace).raise_for_status()

        def get(group, path):
            return api.get(f"/{group}/namespaces/test/{path}").raise_for_status().json()

        def deploy(values):
            target = ["--kubeconfig", kubeconfig, "--namespace", "test"]
            helm("upgrade", "--install", "epd", CHART, *target, values=values)
            deployments = get("apis/apps/v1", "deployments")["items"]
            for deployment in deployments:  # as its controller would: pods are checked further
                pod = deployment["spec"]["template"]
                pod["metadata"]["name"] = "trial"
                answer = api.post("/api/v1/namespaces/test/pods?dryRun=All", json=pod)
                assert answer.status_code == 201, answer.text
            return {deployment["metadata"]["name"] for deployment in deployments}

        assert deploy(None) == {f"epd-{name}" for name in (*SERVICES, "redis")}
        made = get("api/v1", "secrets/epd")["data"]
        assert len(set(made.values())) == 3

        deploy(EVERYTHING)
        assert made.items() < get("api/v1", "secrets/epd")["data"].items()
        assert len(get("apis/autoscaling/v2", "horizontalpodautoscalers")["items"]) == 4

        own_redis = {"redis": {"enabled": False}, "secrets": {"existingSecret": "mine"}}
        assert deploy(own_redis | {"topology": "epd"}) == {"epd-gateway", "epd-decode"}

        namespace["metadata"]["labels"] = dict.fromkeys(labels, "privileged")
        api.put("/api/v1/namespaces/test", json=namespace).raise_for_status()
        assert len(deploy(IPC)) == 5
        assert get("apis/apps/v1", "deployments/epd-decode")["spec"]["template"]["spec"][
            "resourceClaims"
        ]
