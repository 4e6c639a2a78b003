"""A real Kubernetes API server on loopback. It has no nodes, so nothing that it accepts runs."""

import contextlib
import json
import secrets
import ssl
import subprocess

import httpx
import yaml

from tests.deploy.tools import ROOT, need, output_of
from tests.support.client import eventually
from tests.support.stack import reserve_port

CHART = ROOT / "deploy/helm/epd"


def helm(*arguments, values=None):
    need("helm")
    given = ["--values", "-"] if values else []
    return output_of("helm", *arguments, *given, input=json.dumps(values))


def render(values=None):
    """The chart's objects, by kind and name."""
    objects = yaml.safe_load_all(helm("template", "epd", CHART, values=values))
    return {(item["kind"], item["metadata"]["name"]): item for item in objects if item}


def make_certificate(folder, name):
    """Signs itself, and is laid out as in a TLS Secret."""
    need("openssl")
    key = ["-newkey", "rsa:2048", "-nodes", "-keyout", folder / "tls.key"]
    subject = ["-subj", "/CN=test", "-addext", f"subjectAltName={name}"]
    output_of("openssl", "req", "-x509", *key, *subject, "-out", folder / "tls.crt")
    (folder / "ca.crt").write_bytes((folder / "tls.crt").read_bytes())


@contextlib.contextmanager
def api_server(folder):
    """Yields an HTTP client, and the path of a kubeconfig."""
    need("etcd", "kube-apiserver")
    make_certificate(folder, "IP:127.0.0.1")
    certificate, key, token = folder / "tls.crt", folder / "tls.key", secrets.token_hex(16)
    (folder / "tokens.csv").write_text(f"{token},test,test,system:masters\n")
    with contextlib.ExitStack() as stack:

        def free_port():
            port, holder = reserve_port()
            stack.callback(holder.close)
            return port

        def start(program, **flags):
            log = folder / f"{program}.log"
            words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
            with log.open("wb") as output:
                process = subprocess.Popen([program, *words], stdout=output, stderr=output)
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process, log

        etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        port = free_port()
        started = [
            start(
                "etcd",
                data_dir=folder / "etcd",
                listen_client_urls=etcd,
                advertise_client_urls=etcd,
                listen_peer_urls=peer,
                initial_advertise_peer_urls=peer,
                initial_cluster=f"default={peer}",
            ),
            start(
                "kube-apiserver",
                etcd_servers=etcd,
                bind_address="127.0.0.1",
                advertise_address="127.0.0.1",
                secure_port=port,
                endpoint_reconciler_type="none",
                tls_cert_file=certificate,
                tls_private_key_file=key,
                token_auth_file=folder / "tokens.csv",
                service_account_issuer="test",
                service_account_key_file=certificate,
                service_account_signing_key_file=key,
                service_cluster_ip_range="10.96.0.0/24",
                disable_admission_plugins="ServiceAccount",  # no controller makes the default one
            ),
        ]
        url = f"https://127.0.0.1:{port}"
        client = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=certificate),
            timeout=60,
            trust_env=False,
        )

        def is_ready():
            for process, log in started:
                assert process.poll() is None, log.read_text()[-3000:]
            with contextlib.suppress(httpx.TransportError):
                return client.get("/readyz").status_code == 200

        eventually(is_ready, "the API server is ready", 180)
        yield client, _write_kubeconfig(folder, url, token)


def _write_kubeconfig(folder, url, token):
    cluster = {"server": url, "certificate-authority": str(folder / "ca.crt")}
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (path := folder / "kubeconfig").touch(0o600)
    path.write_text(json.dumps(config))
    return path
