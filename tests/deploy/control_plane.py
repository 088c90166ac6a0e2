"""A real Kubernetes control plane on loopback: etcd, the API server, the controllers and the scheduler."""

import secrets
import subprocess
from contextlib import ExitStack, contextmanager

import httpx
import trustme
import yaml

from kvbench.chaos.sites import unused_ports
from tests.deploy.api import Api, eventually
from tests.support.processes import program

# No node controller, which would evict the Pods of nodes that send no heartbeat.
_CONTROLLERS = (
    "deployment,replicaset,serviceaccount,endpointslice,garbagecollector,disruption,persistentvolume-binder,"
    "horizontalpodautoscaling"
)


@contextmanager
def control_plane(folder):
    ports = unused_ports()
    store, peers, port = f"http://127.0.0.1:{next(ports)}", f"http://127.0.0.1:{next(ports)}", next(ports)
    kubeconfig = _write_credentials(folder, f"https://127.0.0.1:{port}")
    with ExitStack() as stack:
        processes = {}

        def start(name, **flags):
            command = [program(name), *(f"--{flag.replace('_', '-')}={to}" for flag, to in flags.items())]
            log = stack.enter_context((folder / f"{name}.log").open("w"))
            processes[name] = stack.enter_context(
                subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
            )
            stack.callback(processes[name].kill)

        def is_ready():
            for name, process in processes.items():
                assert process.poll() is None, (folder / f"{name}.log").read_text()[-2000:]
            try:
                return api.http.get("/readyz").is_success
            except httpx.TransportError:
                return False

        start(
            "etcd",
            data_dir="etcd",
            listen_client_urls=store,
            advertise_client_urls=store,
            listen_peer_urls=peers,
            unsafe_no_fsync="true",
        )
        start(
            "kube-apiserver",
            etcd_servers=store,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=port,
            endpoint_reconciler_type="none",
            service_cluster_ip_range="10.96.0.0/16",
            tls_cert_file="server.pem",
            tls_private_key_file="server.key",
            token_auth_file="tokens.csv",
            authorization_mode="RBAC",
            service_account_issuer="kvrelay-tests",
            service_account_key_file="server.key",
            service_account_signing_key_file="server.key",
            disable_admission_plugins="TaintNodesByCondition",
        )
        api = Api(kubeconfig)
        stack.callback(api.http.close)
        eventually(is_ready)
        clients = {"kubeconfig": kubeconfig, "leader_elect": "false", "secure_port": 0}
        start(
            "kube-controller-manager",
            controllers=_CONTROLLERS,
            horizontal_pod_autoscaler_sync_period="1s",
            **clients,
        )
        start("kube-scheduler", **clients)
        yield api


def _write_credentials(folder, url):
    authority, token = trustme.CA(), secrets.token_hex()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    certificate.cert_chain_pems[0].write_to_path(folder / "server.pem")
    certificate.private_key_pem.write_to_path(folder / "server.key")
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    server = {"server": url, "certificate-authority": str(folder / "ca.pem")}
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (kubeconfig := folder / "kubeconfig").touch(0o600)
    kubeconfig.write_text(yaml.safe_dump(config))
    return kubeconfig
