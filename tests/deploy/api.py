"""As much of a Kubernetes client as the tests need."""

import ssl
import time

import httpx
import yaml

_GROUPS = {
    "deployments": "apps/v1",
    "replicasets": "apps/v1",
    "horizontalpodautoscalers": "autoscaling/v2",
    "endpointslices": "discovery.k8s.io/v1",
    "ingresses": "networking.k8s.io/v1",
    "networkpolicies": "networking.k8s.io/v1",
    "poddisruptionbudgets": "policy/v1",
    "customresourcedefinitions": "apiextensions.k8s.io/v1",
    "scaledobjects": "keda.sh/v1alpha1",
    "servicemonitors": "monitoring.coreos.com/v1",
    "httproutes": "gateway.networking.k8s.io/v1",
    "prometheusrules": "monitoring.coreos.com/v1",
}
MERGE = {"content-type": "application/merge-patch+json"}


def eventually(condition, seconds=90):
    """Returns its first true value. It asks slowly enough to leave the API server some CPU."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.1)
    return value


def path_of(plural, namespace=None, name=None):
    group = f"apis/{_GROUPS[plural]}" if plural in _GROUPS else "api/v1"
    return "/" + "/".join(filter(None, [group, namespace and f"namespaces/{namespace}", plural, name]))


def connection(kubeconfig):
    """The arguments of an httpx client."""
    config = yaml.safe_load(kubeconfig.read_text())
    cluster = config["clusters"][0]["cluster"]
    return {
        "base_url": cluster["server"],
        "verify": ssl.create_default_context(cafile=cluster["certificate-authority"]),
        "headers": {"authorization": f"Bearer {config['users'][0]['user']['token']}"},
        "timeout": 60,
        "trust_env": False,
    }


def component_of(item):
    return item["metadata"].get("labels", {}).get("app.kubernetes.io/component")


class Api:
    def __init__(self, kubeconfig):
        self.kubeconfig, self.http = kubeconfig, httpx.Client(**connection(kubeconfig))

    def get(self, plural, namespace=None, name=None):
        return self._call("GET", path_of(plural, namespace, name))

    def list(self, plural, namespace=None):
        return self.get(plural, namespace)["items"]

    def create(self, plural, namespace, name, labels=None, **fields):
        body = {"metadata": {"name": name, "labels": labels}, **fields}
        return self._call("POST", path_of(plural, namespace), json=body)

    def delete(self, plural, namespace=None, name=None, **options):
        self._call("DELETE", path_of(plural, namespace, name), params=options)

    def add_node(self, name, labels=None, *, cpu=16, memory="128Gi", **devices):
        room = {"cpu": cpu, "memory": memory, "pods": 100} | devices
        labels = {"kubernetes.io/hostname": name} | (labels or {})
        self.create("nodes", None, name, labels, status={"capacity": room, "allocatable": room})

    def add_restricted_namespace(self, name):
        self.create("namespaces", None, name, {"pod-security.kubernetes.io/enforce": "restricted"})
        eventually(lambda: self.list("serviceaccounts", name))  # No Pod is admitted until then.

    def add_stand_in_kind(self, kind, plural, group, version):
        """It accepts any fields."""
        anything = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        versions = [{"name": version, "served": True, "storage": True, "schema": anything}]
        names = {"kind": kind, "plural": plural}
        spec = {"group": group, "scope": "Namespaced", "names": names, "versions": versions}
        # The API server wants this of a group under k8s.io.
        annotations = {"api-approved.kubernetes.io": "unapproved, a stand-in"}
        metadata = {"name": f"{plural}.{group}", "annotations": annotations}
        self.create("customresourcedefinitions", None, None, metadata=metadata, spec=spec)

    def _call(self, method, path, **options):
        response = self.http.request(method, path, **options)
        assert response.is_success, response.text
        return response.json()
