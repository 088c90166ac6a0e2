"""helm against a real control plane, in namespaces that enforce the restricted profile. No Pod runs."""

import itertools
import subprocess
from collections import Counter

import pytest

from tests.deploy.api import MERGE, component_of, eventually, path_of
from tests.deploy.control_plane import control_plane
from tests.deploy.helm import CHART, IMAGE, PLATFORM, REQUIRED, ROOT, HelmError, Release, rendered
from tests.support.variants import long

GPU = "nvidia.com/gpu"
LAST_RELEASE = "632c6cf"
OPERATORS_KINDS = {
    "ScaledObject": ("keda.sh", "v1alpha1"),
    "ServiceMonitor": ("monitoring.coreos.com", "v1"),
    "PrometheusRule": ("monitoring.coreos.com", "v1"),
    "HTTPRoute": ("gateway.networking.k8s.io", "v1"),
}
CHARTS_KINDS = [
    *("deployments", "replicasets", "services", "secrets", "ingresses", "networkpolicies"),
    *("poddisruptionbudgets", "scaledobjects", "servicemonitors", "prometheusrules", "httproutes"),
    "horizontalpodautoscalers",
]
# A pool that KEDA would size begins with one Pod.
EXAMPLES_PODS = {
    "cpu": {"router": 2, "prefill": 1, "decode": 1, "redis": 1},
    "gpu": {"router": 2, "prefill": 2, "decode": 2, "redis": 1},
    "gpu-production": {"router": 3, "prefill": 1, "decode": 1},
}
_numbers = itertools.count()


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as api:
        for kind, (group, version) in OPERATORS_KINDS.items():
            api.add_stand_in_kind(kind, f"{kind.lower()}s", group, version)
        eventually(lambda: all(api.http.get(path_of(plural)).is_success for plural in CHARTS_KINDS))
        yield api


@pytest.fixture
def release(api):
    yield (release := Release(api, f"test-{next(_numbers)}"))
    for plural in ("deployments", "replicasets", "pods"):
        api.delete(plural, release.namespace, gracePeriodSeconds=0)
    api.delete("nodes")


def live_pods(release):
    return [pod for pod in release.list("pods") if "deletionTimestamp" not in pod["metadata"]]


def images(release):
    return {
        (component_of(pod), pod["spec"]["containers"][0]["image"])
        for pod in live_pods(release)
        if component_of(pod) != "redis"
    }


def test_every_example_is_tested():
    assert {path.stem for path in (CHART / "examples").iterdir()} == set(EXAMPLES_PODS)


def test_the_namespace_refuses_an_unrestricted_pod(api, release):
    with pytest.raises(AssertionError, match="violates PodSecurity"):
        api.create("pods", release.namespace, "root", spec={"containers": [{"name": "a", "image": "a"}]})


@pytest.mark.parametrize("example", [long(one) if one == "gpu" else one for one in EXAMPLES_PODS])
def test_an_example_installs_upgrades_rolls_back_and_uninstalls(api, release, example):
    for product in ("NVIDIA-H100-80GB-HBM3", "NVIDIA-H200"):
        api.add_node(product.lower(), {f"{GPU}.product": product}, **{GPU: 2, "rdma/ib": 2})
    values = f"--values={CHART}/examples/{example}.yaml"
    members = ("router", "prefill", "decode")

    release.helm("install", CHART, values, values=IMAGE)
    eventually(lambda: Counter(map(component_of, live_pods(release))) == EXAMPLES_PODS[example])
    if example != "gpu-production":  # Its claim is not there.
        eventually(lambda: all("nodeName" in pod["spec"] for pod in live_pods(release)))
    secrets = release.secrets()
    assert secrets.keys() == {"kvrelay-cluster", *["kvrelay-api-key"] * (example != "gpu-production")}

    release.helm("upgrade", CHART, values, values=IMAGE | {"image.tag": "two"})
    eventually(lambda: images(release) >= {(member, "kvrelay:two") for member in members})
    assert release.secrets() == secrets

    release.helm("rollback")
    templates = [
        one["spec"]["template"] for one in release.list("deployments") if component_of(one) in members
    ]
    assert [template["spec"]["containers"][0]["image"] for template in templates] == ["kvrelay:one"] * 3
    assert release.secrets() == secrets

    release.helm("uninstall")
    eventually(lambda: not live_pods(release) and not any(map(release.list, CHARTS_KINDS)))


def test_a_misspelt_value_stops_the_install(release):
    with pytest.raises(HelmError, match="kv-cache-dtpye"):
        release.helm("install", CHART, values=REQUIRED | {"decode.settings.kv-cache-dtpye": "float32"})
    assert not release.list("deployments")


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"decode.gpus": 1, "decode.replicas": 3}, f"decode needs 3 Pod.s. with 1 {GPU} each.* room for 2"),
        ({"decode.gpus": 1, "decode.replicas": 2, "prefill.gpus": 1}, f"need 3 {GPU} in all.* have 2"),
        ({"prefill.resources.limits.memory": "9Gi"}, "prefill needs 1 Pod.s. with 9Gi memory.* room for 0"),
        ({"decode.resources.requests.cpu": 3.5, "decode.replicas": 2}, "need 8 cpu in all.* have 7.8"),
        ({"router.settings.api-server-count": 4}, "router needs 2 Pod.s. with 4 cpu each"),
        ({"decode.resources.limits": {"rdma/ib": 1}}, "with 1 rdma/ib each"),
        ({"decode.nodeSelector": {"pool": "big"}}, 'decode.nodeSelector, {"pool":"big"}'),
        ({"nodeSelector": {"pool": "big"}}, 'router.nodeSelector, {"pool":"big"}'),
        ({"decode.gpus": 1, "gpuResourceName": "example.com/gpu"}, "with 1 example.com/gpu each"),
        (
            {"decode": {"hostNetwork": True, "replicas": 3}, "networkPolicy.enabled": False},
            "decode needs a node for each of its 3 Pods",
        ),
    ],
)
def test_what_the_nodes_lack_stops_the_install(api, release, values, complaint):
    for name in ("a", "b"):
        api.add_node(name, cpu="3900m", memory="8000000Ki", **{GPU: 1})
    with pytest.raises(HelmError, match=complaint):
        release.helm("install", CHART, values=REQUIRED | values)
    assert not release.list("deployments")


def test_without_that_check_an_event_says_what_is_lacking(api, release):
    api.add_node("a")
    notes = release.helm("install", CHART, values=REQUIRED | {"decode.gpus": 1, "checkCapacity": False})
    assert "events --types=Warning" in notes

    def warnings_of_decode():
        """Other objects may have passing warnings first."""
        events = (event for event in release.list("events") if event["type"] == "Warning")
        return [event for event in events if event["involvedObject"]["name"].startswith("kvrelay-decode-")]

    warnings = eventually(warnings_of_decode)
    assert f"Insufficient {GPU}" in warnings[0]["message"]


def test_a_platform_teams_values_install_together(api, release):
    api.add_node("a", {"fleet": "llm"}, **{"example.com/gpu": 2})
    notes = release.helm("install", CHART, PLATFORM, values=REQUIRED)
    assert "port-forward service/chat 8000:80 " in notes
    assert f"http://chat.{release.namespace}:80/v1" in notes
    eventually(lambda: Counter(map(component_of, live_pods(release))) == EXAMPLES_PODS["cpu"])
    priorities = {component_of(pod): pod["spec"]["priority"] for pod in live_pods(release)}
    assert priorities == {"router": 1_000_000, "prefill": 0, "decode": 1_000_000, "redis": 1_000_000}
    test = rendered(REQUIRED, PLATFORM)["Pod", "chat-test"]  # A hook, which no install makes.
    assert (
        api.create("pods", release.namespace, "test", spec=test["spec"])["spec"]["serviceAccountName"]
        == "chat"
    )


def test_pools_on_their_nodes_network_share_a_node_but_a_pools_workers_do_not(api, release):
    privileged = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "privileged"}}}
    api.http.patch(
        path_of("namespaces", name=release.namespace), json=privileged, headers=MERGE
    ).raise_for_status()
    for name in ("a", "b"):
        api.add_node(name)
    # The scheduler would put them all on one node, if it could.
    first = {
        "weight": 100,
        "preference": {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["a"]}]},
    }
    pool = {
        "replicas": 2,
        "hostNetwork": True,
        "hostIPC": True,
        "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [first]}},
    }
    values = {"prefill": pool, "decode": pool, "networkPolicy.nodeCidrs": ["192.0.2.0/24"]}
    assert "no NetworkPolicy guards" in release.helm("install", CHART, values=REQUIRED | values)

    def places():
        pods = [pod for pod in live_pods(release) if pod["spec"].get("hostNetwork")]
        return {(component_of(pod), pod["spec"].get("nodeName")) for pod in pods}

    eventually(lambda: places() == set(itertools.product(("prefill", "decode"), "ab")))


@pytest.mark.long
def test_the_last_releases_chart_upgrades_in_place(api, release, tmp_path):
    chart = CHART.relative_to(ROOT)
    archive = subprocess.check_output(["git", "archive", LAST_RELEASE, chart], cwd=ROOT)
    subprocess.run(["tar", "x", "-C", tmp_path], input=archive, check=True)
    api.add_node("a")

    def deployments():
        return {one["metadata"]["uid"]: one["spec"] for one in release.list("deployments")}

    values = REQUIRED | {"monitoring.enabled": True, "ingress": {"enabled": True, "host": "a.example.com"}}
    release.helm("install", tmp_path / chart, values=values)
    released, token = deployments(), release.secrets()["kvrelay-cluster"]
    # This keeps the old chart's values.yaml, so the templates' own defaults must be those of the new one.
    release.helm("upgrade", CHART, "--reuse-values")
    reused = release.manifest()
    release.helm("upgrade", CHART, "--reset-values", values=values)
    assert release.manifest() == reused

    for more in ({"podSecurityContext.runAsUser": None}, {"commonLabels.a": "b"}, {"podLabels.c": "d"}):
        release.helm("upgrade", CHART, "--reuse-values", values=more)
    upgraded = deployments()
    assert upgraded.keys() == released.keys()
    for uid, spec in upgraded.items():
        assert spec["selector"] == released[uid]["selector"]
        assert "runAsUser" not in spec["template"]["spec"]["securityContext"]
        assert spec["template"]["metadata"]["labels"] == spec["selector"]["matchLabels"] | {
            "a": "b",
            "c": "d",
        }
    assert release.secrets()["kvrelay-cluster"] == token
