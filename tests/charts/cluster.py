"""A real Kubernetes API server on loopback. It has no nodes, so it validates objects and starts no pods."""

import contextlib
import json
import secrets
import ssl
import subprocess
from pathlib import Path

import httpx
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.serving.servers import ROOT, free_port, until

CHART = ROOT / "charts/flyte-batching"


class Cluster:
    def __init__(self, folder, url, token):
        self.folder = folder
        authority = folder / "apiserver.crt"
        self.api = httpx.Client(
            base_url=url,
            headers={"authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=authority),
        )
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": url, "certificate-authority": str(authority)}}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "models"}}],
        }
        (folder / "kubeconfig").write_text(json.dumps(config))

    def get(self, group, kind, name):
        """The stored object, or None."""
        response = self.api.get(f"/{group}/namespaces/models/{kind}/{name}")
        return None if response.status_code == 404 else response.raise_for_status().json()

    def create(self, path, body):
        response = self.api.post(path, json=body, params={"fieldValidation": "Strict"})
        assert response.status_code == 201, response.text

    def helm(self, *arguments, values):
        command = ["helm", *arguments, CHART, "--values=-", f"--kubeconfig={self.folder}/kubeconfig"]
        return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True, timeout=100)

    def install(self, release, values):
        """The notes. Installs, or upgrades."""
        done = self.helm("upgrade", "--install", release, values=values)
        assert done.returncode == 0, done.stderr
        return done.stdout.partition("NOTES:")[2]


@contextlib.contextmanager
def running_cluster(folder: Path):
    store, peer, url = (f"{scheme}://127.0.0.1:{free_port()}" for scheme in ("http", "http", "https"))
    token, key = secrets.token_hex(), folder / "accounts.key"
    (folder / "tokens.csv").write_text(f"{token},test,test,system:masters\n")
    pem = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    key.write_bytes(rsa.generate_private_key(65537, 2048).private_bytes(*pem))
    etcd = f"""etcd --data-dir={folder}/etcd --listen-client-urls={store} --advertise-client-urls={store}
        --listen-peer-urls={peer} --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}"""
    apiserver = f"""kube-apiserver --etcd-servers={store} --cert-dir={folder} --secure-port={url.split(":")[-1]}
        --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
        --token-auth-file={folder}/tokens.csv --service-account-issuer={url} --service-account-key-file={key}
        --service-account-signing-key-file={key} --service-cluster-ip-range=10.0.0.0/24"""

    with contextlib.ExitStack() as stack:
        log, processes = stack.enter_context(open(folder / "log", "w")), []
        for command in etcd, apiserver:
            processes.append(stack.enter_context(subprocess.Popen(command.split(), stdout=log, stderr=log)))
            stack.callback(processes[-1].kill)

        def ready():
            assert all(process.poll() is None for process in processes), (folder / "log").read_text()
            with contextlib.suppress(OSError, httpx.TransportError):
                cluster = Cluster(folder, url, token)
                return cluster if cluster.api.get("/readyz").is_success else None

        yield until(ready, timeout_s=120, every_s=0.25)
