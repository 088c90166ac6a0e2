"""The chart on the stand-in node with keys and both kinds of TLS, and clients to put it under load."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import count

import pytest
import trustme

from tests.deploy.api import component_of, eventually
from tests.deploy.control_plane import control_plane
from tests.deploy.helm import CHART, REQUIRED, ROOT, Release
from tests.deploy.load import LANES
from tests.support.processes import PACED, program

MEMBERS = ("router", "prefill", "decode")
_KEY = "sk-rehearsal"
_POOL = {"gpus": 1, "resources": {"limits": {"cpu": "150m"}}}
# With no cache, each worker would compile the kernels again.
_ENV = PACED | {"NUMBA_CACHE_DIR": "/models/numba"}
_VALUES = REQUIRED | {
    "model.cacheClaim": "models",
    "secrets": {"apiKeys": "keys", "tls": "tls", "clusterTls": "tls"},
    # The node has one pretend GPU for each worker, and none to spare.
    "prefill": _POOL,
    "decode": _POOL | {"replicas": 2},
    "settings": {"device": "cpu", "threads-per-worker": 1, "num-kv-blocks": 512},
    "env": [{"name": name, "value": value} for name, value in _ENV.items()],
}


@contextmanager
def rehearsal(folder, models):
    """`models` becomes the cache volume, and must hold the model `tiny`."""
    if sys.platform != "linux" or os.geteuid():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the stand-in node needs root on Linux")
    for name in ("redis-server", "ip", "nsenter", "unshare"):
        program(name)
    with control_plane(folder) as api, _node(api, folder / "pods") as node:
        stage = Rehearsal(api, node, folder / "pods")
        stage.add_prerequisites(models)
        stage.roll("install", CHART, values=_VALUES)
        yield stage


@contextmanager
def _node(api, folder):
    api.add_node("stand-in", **{"nvidia.com/gpu": 3})
    # It is process 1 of a namespace, so every Pod's processes end with it.
    launcher = ["unshare", "--pid", "--mount-proc", "--kill-child"]
    command = [*launcher, sys.executable, "-m", "tests.deploy.node", api.kubeconfig, folder]
    # In its own session, since a group that loses its shell while a Pod is stopped gets SIGHUP.
    options = {"cwd": ROOT, "env": {"PATH": os.environ["PATH"]}, "start_new_session": True}
    with subprocess.Popen(command, stdin=subprocess.PIPE, **options) as node:
        yield node


class Rehearsal(Release):
    def __init__(self, api, node, folder):
        super().__init__(api, "llm")
        self._node, self._folder, self._loads = node, folder, count()

    def add_prerequisites(self, models):
        authority = trustme.CA()
        certificate = authority.issue_cert("kvrelay", "kvrelay-headless")
        pems = {
            "ca.crt": authority.cert_pem,
            "tls.crt": certificate.cert_chain_pems[0],
            "tls.key": certificate.private_key_pem,
        }
        files = {name: pem.bytes().decode() for name, pem in pems.items()}
        self.api.create("secrets", self.namespace, "tls", stringData=files)
        self.api.create("secrets", self.namespace, "keys", stringData={"keys": f"# Ours.\n{_KEY} team\n"})
        size, shared = {"storage": "1Gi"}, {"accessModes": ["ReadWriteMany"]}
        volume = shared | {"capacity": size, "hostPath": {"path": str(models)}}
        self.api.create("persistentvolumes", None, "models", spec=volume)
        claim = shared | {"resources": {"requests": size}}
        self.api.create("persistentvolumeclaims", self.namespace, "models", spec=claim)

    def upgrade(self, values):
        return self.roll("upgrade", CHART, "--reuse-values", values=values)

    def roll(self, *arguments, values=None):
        before = self.members()
        self.helm(*arguments, values=values)
        return self._settle(before)

    def use_cpu(self, amount, *, until_routers):
        """Stands in for metrics-server: says that each router uses that much, until the autoscaler acts."""
        before, path = self.members(), f"/apis/metrics.k8s.io/v1beta1/namespaces/{self.namespace}/pods"
        if not self.api.http.get(path).is_success:
            self.api.add_stand_in_kind("PodMetrics", "pods", "metrics.k8s.io", "v1beta1")
            eventually(lambda: self.api.http.get(path).is_success)
        self.api.http.delete(path).raise_for_status()
        usage = [{"name": "kvrelay", "usage": {"cpu": amount}}, {"name": "sidecar", "usage": {"cpu": "9"}}]
        sample = {"apiVersion": "metrics.k8s.io/v1beta1", "kind": "PodMetrics", "containers": usage}
        sample |= {"timestamp": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"), "window": "0s"}
        for name, pod in before.items():
            metadata = {"name": name, "labels": pod["metadata"]["labels"]}
            self.api.http.post(path, json=sample | {"metadata": metadata}).raise_for_status()
        return self._settle(before, until_routers)

    def _settle(self, before, routers=None):
        """Waits until the rollout is over. Returns how each Pod that it removed ended, by name."""
        self._eventually(lambda: routers in (None, self.router_count()) and self._is_settled())
        gone = before.keys() - self.members().keys()
        return {name: json.loads((self._folder / name / "ending.json").read_text()) for name in gone}

    def members(self):
        return {pod["metadata"]["name"]: pod for pod in self.list("pods") if component_of(pod) in MEMBERS}

    def router_count(self):
        return self.api.get("deployments", self.namespace, "kvrelay-router")["spec"]["replicas"]

    def log(self, name):
        return path.read_text() if (path := self._folder / name / "log").exists() else ""

    @contextmanager
    def under_load(self):
        """Yields a function that gives the replies so far. It waits for those in flight at the end."""
        name = f"load-{next(self._loads)}"

        def replies():
            lines = self.log(name).split("\n")[:-1]
            return [json.loads(line) for line in lines if line.startswith("{")]

        self.api.create("pods", self.namespace, name, spec=self._load_spec())
        try:
            self._eventually(lambda: len(replies()) >= len(LANES))
            yield replies
        finally:
            self.api.delete("pods", self.namespace, name)
        self._eventually((ending := self._folder / name / "ending.json").exists)
        assert json.loads(ending.read_text())["status"] == 0, self.log(name)

    def _load_spec(self):
        router = self.api.get("deployments", self.namespace, "kvrelay-router")["spec"]["template"]["spec"]
        container = {
            "name": "load",
            "image": "kvrelay",
            "command": ["python", "-m", "tests.deploy.load", "kvrelay"],
            "env": [{"name": "API_KEY", "value": _KEY}],
            "volumeMounts": [{"name": "tls", "mountPath": "/tls"}],
            "securityContext": router["containers"][0]["securityContext"],
        }
        return {
            "containers": [container],
            "volumes": [{"name": "tls", "secret": {"secretName": "tls"}}],
            "securityContext": router["securityContext"],
            "terminationGracePeriodSeconds": 80,
            "automountServiceAccountToken": False,
        }

    def _is_settled(self):
        for deployment in self.list("deployments"):
            status, wanted = deployment["status"], deployment["spec"]["replicas"]
            counts = {status.get(name) for name in ("replicas", "updatedReplicas", "availableReplicas")}
            if status.get("observedGeneration") != deployment["metadata"]["generation"] or counts != {wanted}:
                return False
        return not any("deletionTimestamp" in pod["metadata"] for pod in self.members().values())

    def _eventually(self, condition):
        """Gives up as soon as a Pod has failed, since the node restarts none."""

        def holds():
            assert self._node.poll() is None, "the stand-in node has exited"
            for ending in self._folder.glob("*/ending.json"):
                text = ending.read_text()
                assert not text or json.loads(text)["status"] == 0, (
                    text + self.log(ending.parent.name)[-3000:]
                )
            return condition()

        eventually(holds, 200)
