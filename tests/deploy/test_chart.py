"""What the chart renders, and what it refuses, with no cluster."""

import base64
import json
import re
import shutil
import tomllib

import pytest
import yaml

from deploy.helm.write_schema import SCHEMA_FILE, values_schema
from kvrelay.settings import Settings
from tests.deploy.helm import CHART, IMAGE, PLATFORM, REQUIRED, ROOT, HelmError, helm, rendered

MEMBERS = ("router", "prefill", "decode")
PODS = (*MEMBERS, "redis", "test")
DIGEST = "sha256:" + "a" * 64


@pytest.fixture(scope="module")
def plain():
    return rendered(REQUIRED)


@pytest.fixture(scope="module")
def production():
    return rendered(IMAGE, f"--values={CHART}/examples/gpu-production.yaml")


@pytest.fixture(scope="module")
def platform():
    return rendered(REQUIRED, PLATFORM)


def part(objects, kind, component):
    """Whatever the release's names begin with."""
    [found] = [one for key, one in objects.items() if key[0] == kind and key[1].endswith(f"-{component}")]
    return found


def template(objects, component):
    if component == "test":
        return part(objects, "Pod", component)
    return part(objects, "Deployment", component)["spec"]["template"]


def pod(objects, component):
    return template(objects, component)["spec"]


def container(objects, component):
    return pod(objects, component)["containers"][0]


def variables(objects, component):
    return {one["name"]: one.get("value") or one["valueFrom"] for one in container(objects, component)["env"]}


def test_the_chart_lints():
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, values=REQUIRED)


def test_the_schema_has_every_setting():
    schema = json.loads(SCHEMA_FILE.read_text())
    names = {name.replace("-", "_") for name in schema["definitions"]["settings"]["properties"]}
    assert names == set(Settings.model_fields), "run `make schema`"
    assert schema == values_schema(), "run `make schema`"


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"prefil.replicas": 2}, "'prefil'"),
        ({"decode.replica": 2}, "'replica'"),
        ({"router.gpus": 1}, "'gpus'"),
        ({"decode.resources.limit.cpu": 1}, "'limit'"),
        ({"settings.block_size": 32}, "'block_size'"),
        ({"settings.kv-cache-dtype": "half"}, "kv-cache-dtype.*bfloat16"),
        ({"decode.settings.port": 9000}, "port cannot be among the settings"),
        ({"settings.cluster-token": "secret"}, "use secrets.cluster"),
        ({"decode.settings.served-model-name": "other"}, "top-level settings"),
        ({"decode.gpus": 2, "settings.tensor-parallel-size": 4}, "decode.gpus is 2, but"),
        ({"secrets.cluster": "ours"}, "set secrets.apiKeys too"),
        ({"secrets.apiKeys": "keys", "settings.allow-unauthenticated": True}, "not both"),
        ({"image.tag": ""}, "image.tag are required"),
        ({"model.name": ""}, "model.name is required"),
        ({"model.name": "org/model"}, "model.revision is required"),
        ({"decode.maxReplicas": 3}, "autoscaling.prometheusUrl is required"),
        ({"decode.maxReplicas": 3, "decode.replicas": 4, "autoscaling.prometheusUrl": "x"}, "from 1 to"),
        ({"router.maxReplicas": 1}, "router.replicas must be from 1 to"),
        ({"router.targetUtilization": 60}, "targetUtilization"),
        ({"decode.replicas": 0, "prefill.replicas": 0}, "both 0"),
        ({"ingress.enabled": True}, "ingress.host is required"),
        (
            {"podSecurityContext.runAsUsr": 1, "decode.livenessProbe.period": 1},
            "(?s)(?=.*'runAsUsr')(?=.*'period')",
        ),
        ({"router.hostNetwork": True}, "'hostNetwork'"),
        ({"image.digest": "latest"}, "image/digest"),
        ({"image.tag": "", "image.digest": DIGEST, "decode.image.repository": "b"}, "decode lacks"),
        ({"commonLabels": {"app.kubernetes.io/name": "ours"}}, "selectors use it"),
        ({"redis.podLabels": {"app.kubernetes.io/component": "router"}}, "selectors use it"),
        ({"podDisruptionBudget": {"minAvailable": 1, "maxUnavailable": 1}}, "not both"),
        ({"decode.gpus": 1, "gpuResourceName": ""}, "decode.gpus needs a gpuResourceName"),
        ({"decode.resourceClaims": [{"name": "gpu"}]}, "decode would serve from the CPU"),
        ({"decode.containerPorts.worker": 7001}, "both 7001"),
        ({"decode.hostNetwork": True}, "networkPolicy.nodeCidrs"),
        ({"networkPolicy.egress.enabled": True, "secrets.redisUrl": "url"}, "egress.redis is required"),
        ({"networkPolicy": {"enabled": False, "egress": {"enabled": True}}}, "needs networkPolicy.enabled"),
        ({"service.nodePort": 30080}, "need a service.type"),
        ({"service.port": 50051}, "must differ"),
        ({"httpRoute.enabled": True}, "parentRefs is required"),
        ({"persistence.enabled": True}, "persistence.size is required"),
        ({"persistence": {"enabled": True, "size": "1Gi"}, "model.cacheClaim": "ours"}, "not both"),
        ({"serviceAccount.annotations.role": "reader"}, "needs serviceAccount.create"),
    ],
)
def test_a_bad_value_is_named(values, complaint):
    with pytest.raises(HelmError, match=complaint):
        rendered(REQUIRED | values)


def test_settings_reach_kvrelay_and_a_pools_own_win(monkeypatch):
    shared = {"max-queued-requests": 2_000_000, "deterministic": True, "gpu-memory-utilization": 0.85}
    objects = rendered(
        REQUIRED | {"settings": shared, "decode": {"gpus": 4, "settings": {"deterministic": False}}}
    )
    for component, device, is_deterministic in (("prefill", "cpu", True), ("decode", "cuda", False)):
        for name, value in variables(objects, component).items():
            if name.startswith("KVRELAY_") and isinstance(value, str):
                monkeypatch.setenv(name, value)
        settings = Settings()
        assert (settings.max_queued_requests, settings.gpu_memory_utilization) == (2_000_000, 0.85)
        assert (settings.device, settings.deterministic) == (device, is_deterministic)
    assert (
        settings.tp_size_of("decode")
        == container(objects, "decode")["resources"]["limits"]["nvidia.com/gpu"]
        == 4
    )


@pytest.mark.parametrize(
    ("given", "drain_seconds"), [(900.5, 900.5), (None, Settings(model="m").drain_seconds)]
)
def test_the_grace_period_covers_the_drain(given, drain_seconds):
    objects = rendered(REQUIRED | {"settings.drain-seconds": given})
    sleep = container(objects, "router")["lifecycle"]["preStop"]["sleep"]["seconds"]
    for component in MEMBERS:
        assert float(variables(objects, component)["KVRELAY_DRAIN_SECONDS"]) == drain_seconds
        assert pod(objects, component)["terminationGracePeriodSeconds"] >= sleep + drain_seconds + 10


def test_a_startup_probe_covers_the_load():
    objects = rendered(REQUIRED | {"model.startupSeconds": 5000})
    for component in MEMBERS:
        probe = container(objects, component)["startupProbe"]
        assert probe["periodSeconds"] * probe["failureThreshold"] >= 5000


def test_shared_memory_is_sized_by_the_values():
    objects = rendered(REQUIRED | {"decode.sharedMemory": "3Gi"})
    mounts = {one["mountPath"]: one["name"] for one in container(objects, "decode")["volumeMounts"]}
    volume = {"name": mounts["/dev/shm"], "emptyDir": {"medium": "Memory", "sizeLimit": "3Gi"}}
    assert volume in pod(objects, "decode")["volumes"]


def test_a_pool_keeps_its_kv_on_the_volume_that_it_is_given():
    objects = rendered(REQUIRED | {"decode.kvDisk.persistentVolumeClaim.claimName": "kv"})
    for component, has_disk in (("decode", True), ("prefill", False)):
        own, volume = (
            container(objects, component),
            {"name": "kv-disk", "persistentVolumeClaim": {"claimName": "kv"}},
        )
        assert (volume in pod(objects, component)["volumes"]) == has_disk
        assert ({"name": "kv-disk", "mountPath": "/kv-disk"} in own["volumeMounts"]) == has_disk
        assert ({"name": "KVRELAY_KV_DISK_PATH", "value": "/kv-disk"} in own["env"]) == has_disk


def test_no_service_sets_variables_and_kvrelay_is_not_process_one(plain):
    for component in MEMBERS:
        assert pod(plain, component)["enableServiceLinks"] is False
        assert pod(plain, component)["shareProcessNamespace"] is True


def test_a_worker_advertises_its_pods_address(plain):
    assert "--advertise-host=$(POD_IP)" in container(plain, "decode")["command"]
    assert variables(plain, "decode")["POD_IP"] == {"fieldRef": {"fieldPath": "status.podIP"}}


def test_a_pool_gets_its_devices_and_secrets(production):
    assert container(production, "decode")["resources"]["limits"] == {"nvidia.com/gpu": 1, "rdma/ib": 1}
    assert pod(production, "decode")["nodeSelector"] != pod(production, "prefill")["nodeSelector"]
    env = variables(production, "decode")
    assert (env["KVRELAY_KV_TRANSPORT"], env["UCX_NET_DEVICES"]) == ("nixl", "mlx5_0:1")
    assert len(env["KVRELAY_REVISION"]) == 40
    assert env["HF_TOKEN"] == {"secretKeyRef": {"name": "hub-token", "key": "token"}}
    assert env["KVRELAY_REDIS_URL"] == {"secretKeyRef": {"name": "redis-url", "key": "url"}}
    assert "api-keys" not in json.dumps(pod(production, "decode"))


def test_routers_need_a_key_that_the_chart_makes_unless_the_user_has_keys_or_opts_out(plain, production):
    assert re.fullmatch(rb"sk-\w{48}", base64.b64decode(plain["Secret", "kvrelay-api-key"]["data"]["keys"]))
    assert variables(plain, "router")["KVRELAY_API_KEY_FILE"] == "/secrets/api-keys/keys"
    for objects, secret in ((plain, "kvrelay-api-key"), (production, "api-keys")):
        assert {"name": "api-keys", "secret": {"secretName": secret}} in pod(objects, "router")["volumes"]
        [given] = objects["Pod", "kvrelay-test"]["spec"]["containers"][0]["env"]
        assert given["valueFrom"]["secretKeyRef"] == {"name": secret, "key": "keys"}
    assert "api-key" not in json.dumps(pod(plain, "decode"))
    assert ("Secret", "kvrelay-api-key") not in production

    opted_out = rendered(REQUIRED | {"router.settings.allow-unauthenticated": True})
    assert variables(opted_out, "router")["KVRELAY_ALLOW_UNAUTHENTICATED"] == "true"
    assert "api-key" not in str(opted_out)


def test_routers_listen_on_both_address_families(plain):
    assert "--host=::" in container(plain, "router")["command"]


def test_your_own_cluster_secret_makes_the_output_repeatable():
    values = REQUIRED | {"secrets.cluster": "ours", "secrets.apiKeys": "keys"}
    assert (objects := rendered(values)) == rendered(values)
    assert variables(objects, "router")["KVRELAY_CLUSTER_TOKEN"]["secretKeyRef"]["name"] == "ours"


def test_keda_owns_the_size_of_an_autoscaled_pool(production):
    scaled = production["ScaledObject", "kvrelay-decode"]["spec"]
    assert "replicas" not in production["Deployment", scaled["scaleTargetRef"]["name"]]["spec"]
    assert (scaled["minReplicaCount"], scaled["maxReplicaCount"]) == (2, 8)
    series = '{namespace="llm",job="kvrelay",role="decode"}'
    query = f"ceil(max(kvrelay:pool_demand_running{series}) + sum(kvrelay:pool_demand_queued{series}))"
    assert scaled["triggers"][0]["metadata"]["query"] == query


def gpu_workers(count):
    return {"decode.gpus": 1, "decode.replicas": count}


@pytest.mark.parametrize(
    ("values", "count", "cpu", "memory", "target"),
    [
        ({"decode.replicas": 99, "settings.device": "auto"}, 1, "500m", "1Gi", "600m"),
        (gpu_workers(8), 1, "500m", "1Gi", "600m"),
        (gpu_workers(8) | {"prefill.gpus": 8}, 2, 2, "1536Mi", "1200m"),
        (gpu_workers(1) | {"decode.maxReplicas": 96, "router.maxReplicas": 8}, 4, 4, "2048Mi", "2400m"),
        (gpu_workers(999) | {"router.targetUtilization": 0.5}, 8, 8, "3072Mi", "4000m"),
        (gpu_workers(999) | {"router.resources.requests.cpu": 12.5}, 12, 12.5, "4096Mi", "7200m"),
        (gpu_workers(999) | {"router.resources.limits.cpu": "500m"}, 1, "500m", "1Gi", "300m"),
        (gpu_workers(999) | {"router.resources.limits.memory": "2G"}, 3, 3, "1792Mi", "1800m"),
        ({"settings.api-server-count": 5, "router.resources.limits.cpu": 3}, 5, 3, "2304Mi", "1800m"),
    ],
)
def test_a_routers_processes_requests_and_target_fit_its_gpu_workers(values, count, cpu, memory, target):
    objects = rendered(REQUIRED | {"router.maxReplicas": 2, "autoscaling.prometheusUrl": "x"} | values)
    assert int(variables(objects, "router").get("KVRELAY_API_SERVER_COUNT", 1)) == count
    assert container(objects, "router")["resources"]["requests"] == {"cpu": cpu, "memory": memory}
    [metric] = part(objects, "HorizontalPodAutoscaler", "router")["spec"]["metrics"]
    assert metric["containerResource"]["target"]["averageValue"] == target
    assert "replicas" not in part(objects, "Deployment", "router")["spec"]


def test_nearly_twice_the_workers_restart_no_router(plain):
    few, many = (template(rendered(REQUIRED | gpu_workers(count)), "router") for count in (17, 32))
    assert few == many != template(plain, "router")
    assert {"name": "tmp", "mountPath": "/tmp"} in many["spec"]["containers"][0]["volumeMounts"]
    assert ("HorizontalPodAutoscaler", "kvrelay-router") not in plain


def test_only_members_may_reach_workers_and_redis(plain):
    def selected(selector):
        return {
            name
            for (kind, name), one in plain.items()
            if kind in ("Deployment", "Pod")
            for labels in [one["spec"].get("template", one)["metadata"]["labels"]]
            if selector["matchLabels"].items() <= labels.items()
            and all(labels[rule["key"]] in rule["values"] for rule in selector["matchExpressions"])
        }

    policy = plain["NetworkPolicy", "kvrelay-internal"]["spec"]
    assert selected(policy["podSelector"]) == {"kvrelay-prefill", "kvrelay-decode", "kvrelay-redis"}
    [[peer]] = [rule["from"] for rule in policy["ingress"]]
    assert "ports" not in policy["ingress"][0], "UCX and NCCL pick their own"
    assert selected(peer["podSelector"]) == {f"kvrelay-{component}" for component in MEMBERS}


def test_the_image_has_the_charts_user_and_every_package(plain):
    dockerfile, allowed = (ROOT / "deploy/Dockerfile").read_text(), (ROOT / ".dockerignore").read_text()
    assert re.findall(r"^USER (\d+)", dockerfile, re.M) == [
        str(pod(plain, "router")["securityContext"]["runAsUser"])
    ]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert {f"!{name}" for name in project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]} <= set(
        allowed.split()
    )


def test_a_gpu_that_is_asked_for_as_a_resource_is_used():
    objects = rendered(REQUIRED | {"decode.resources": {"limits": {"nvidia.com/mig-3g.40gb": 1}}})
    for pool, device in (("prefill", "cpu"), ("decode", "cuda")):
        [container] = objects["Deployment", f"kvrelay-{pool}"]["spec"]["template"]["spec"]["containers"]
        assert {"name": "KVRELAY_DEVICE", "value": device} in container["env"]


def test_a_throughput_pool_has_its_own_limits_and_tenants_limits_reach_the_routers(plain):
    assert ("Deployment", "kvrelay-throughput") not in plain
    limits = ["* concurrent=2", "a requests-per-minute=9"]
    values = {
        "throughput.replicas": 2,
        "throughput.settings.max-num-seqs": 512,
        "settings.tenant-limit": limits,
    }
    objects = rendered(REQUIRED | values)
    assert "--role=throughput" in container(objects, "throughput")["command"]
    assert variables(objects, "throughput")["KVRELAY_MAX_NUM_SEQS"] == "512"
    assert "KVRELAY_MAX_NUM_SEQS" not in variables(objects, "decode")
    assert ("PodDisruptionBudget", "kvrelay-throughput") in objects
    given = variables(objects, "router")["KVRELAY_TENANT_LIMIT"]
    assert Settings(model="m", tenant_limit=given).tenant_limit == limits


def test_the_templates_defaults_are_those_of_the_values_file(tmp_path):
    """`helm upgrade --reuse-values` keeps the values.yaml of the chart that was installed."""
    released = set((ROOT / "tests/release/632c6cf/interface.txt").read_text().splitlines())

    def as_released(value, prefix="helm "):
        if not any(line.startswith(prefix) for line in released):
            return value
        kept = (name for name in value if prefix + name in released)
        return {name: as_released(value[name], f"{prefix}{name}.") for name in kept}

    file = shutil.copytree(CHART, tmp_path / "chart") / "values.yaml"
    file.write_text(yaml.safe_dump(as_released(yaml.safe_load(file.read_text()))))
    switches = (
        "ingress",
        "httpRoute",
        "persistence",
        "monitoring",
        "monitoring.dashboard",
        "networkPolicy.egress",
    )
    values = REQUIRED | {f"{name}.enabled": True for name in switches}
    values |= {"ingress.host": "a", "httpRoute.parentRefs": [{"name": "a"}], "persistence.size": "1Gi"}
    values |= {"router.maxReplicas": 3, "decode.replicas": 20}
    values |= {"serviceAccount.create": True, "decode.gpus": 1, "secrets": {"cluster": "a", "apiKeys": "b"}}
    assert rendered(values, chart=file.parent) == rendered(values)


def test_objects_and_lists_among_the_settings_reach_kvrelay(monkeypatch):
    kwargs = {"enable_thinking": False, "note": 'a "$(HOME)", $$', "budget": {"tokens": 2_000_000}}
    given = {"default-chat-template-kwargs": kwargs, "model-aliases": ["a", "b"], "allowed-origins": "*"}
    for name, value in variables(rendered(REQUIRED | {"settings": given}), "router").items():
        if name.removeprefix("KVRELAY_").lower().replace("_", "-") in given:
            assert "$" not in value, "Kubernetes would expand it"
            monkeypatch.setenv(name, value)
    settings = Settings(model="m")
    assert settings.default_chat_template_kwargs == kwargs
    assert (settings.model_aliases, settings.allowed_origins) == (["a", "b"], ["*"])


def test_overrides_rename_every_object_and_reference(platform):
    assert {name.split("-")[0] for _, name in platform} == {"chat", "serving", "proxy"}
    assert variables(platform, "decode")["KVRELAY_REDIS_URL"].endswith("@chat-redis:6379")
    assert not re.search(r"'app.kubernetes.io/name': 'kvrelay'|'kvrelay-(cluster|api-key)'", str(platform))
    assert ("Service", "kvrelay-llm") in rendered(REQUIRED | {"nameOverride": "llm"})


def test_labels_reach_every_object_and_pod_but_no_selector(platform):
    for (_, name), one in platform.items():
        if name.startswith("chat"):
            assert one["metadata"]["labels"]["team"] == "007"
            assert one["metadata"]["annotations"]["owner"] == "a: b # c"
    for component in PODS:
        metadata = template(platform, component)["metadata"]
        tier = "front" if component == "router" else "pod"
        assert metadata["labels"].items() >= {"team": "007", "billed": "true", "tier": tier}.items()
        assert metadata["annotations"]["note"] == "{{ no template }}"
    assert part(platform, "Deployment", "router")["spec"]["selector"]["matchLabels"] == {
        "app.kubernetes.io/name": "llm",
        "app.kubernetes.io/instance": "kvrelay",
        "app.kubernetes.io/component": "router",
    }


def test_only_routers_and_workers_get_a_token_and_only_if_asked(plain, platform):
    assert platform["ServiceAccount", "chat"]["metadata"]["annotations"]["role"] == "reader"
    theirs = rendered(REQUIRED | {"serviceAccount.name": "theirs"})
    assert "ServiceAccount" not in {kind for kind, _ in plain | theirs}
    for component in PODS:
        accounts = [
            (spec.get("serviceAccountName"), spec["automountServiceAccountToken"])
            for spec in (pod(objects, component) for objects in (plain, theirs, platform))
        ]
        assert accounts == [(None, False), ("theirs", False), ("chat", component in MEMBERS)]


def test_a_security_context_changes_only_the_fields_that_it_names(plain, platform):
    for component in PODS:
        expected = pod(plain, component)["securityContext"] | {
            "runAsUser": 1000660000,
            "supplementalGroups": [44],
        }
        del expected["runAsGroup"]
        assert pod(platform, component)["securityContext"] == expected
        writable = container(plain, component)["securityContext"] | {"readOnlyRootFilesystem": False}
        assert container(platform, component)["securityContext"] == writable


def test_a_components_placement_goes_over_the_top_levels(platform):
    for component in PODS:
        spec, is_prefill = pod(platform, component), component == "prefill"
        assert (spec["schedulerName"], spec["nodeSelector"]) == ("batch", {"fleet": "llm"})
        assert spec.get("priorityClassName") == (None if is_prefill else "serving")
        assert [one["key"] for one in spec["tolerations"]] == ["llm", *["gpu"] * is_prefill]
        assert ("affinity" in spec) == (component == "redis")
    assert template(platform, "redis")["metadata"]["annotations"]["evict"] == "false"


def test_a_spread_constraint_counts_its_own_components_pods(platform):
    for component in MEMBERS:
        [constraint] = pod(platform, component)["topologySpreadConstraints"]
        assert constraint["topologyKey"] == "topology.kubernetes.io/zone"
        assert constraint["labelSelector"] == part(platform, "Deployment", component)["spec"]["selector"]


def test_a_sidecar_outlives_the_drain_and_keeps_its_own_security_context(platform):
    for component in MEMBERS:
        fetch, logs = pod(platform, component)["initContainers"]
        assert (fetch.get("restartPolicy"), logs["restartPolicy"]) == (None, "Always")
        assert fetch["securityContext"]["capabilities"] == {"drop": ["ALL"]}
        assert logs["securityContext"]["runAsUser"] == 2
    assert "initContainers" not in pod(platform, "redis")


def test_a_pools_volumes_and_variables_join_or_replace_the_others(platform):
    def sources(component):
        volumes = {one["name"]: one for one in pod(platform, component)["volumes"]}
        mounts = container(platform, component)["volumeMounts"]
        assert len(volumes) == len(pod(platform, component)["volumes"])
        assert len({one["mountPath"] for one in mounts}) == len(mounts)
        return {one["mountPath"]: volumes[one["name"]] for one in mounts}

    assert sources("prefill")["/models"]["persistentVolumeClaim"] == {"claimName": "chat-models"}
    assert sources("decode")["/models"] == {"name": "models", "emptyDir": {"sizeLimit": "1Ti"}}
    assert sources("decode")["/tmp"] == sources("decode")["/scratch"] != sources("prefill")["/tmp"]
    assert [len(container(platform, one)["envFrom"]) for one in MEMBERS] == [1, 1, 2]
    assert platform["PersistentVolumeClaim", "chat-models"]["spec"] == {
        "accessModes": ["ReadWriteMany"],
        "storageClassName": "shared",
        "resources": {"requests": {"storage": "200Gi"}},
    }


def test_a_component_with_its_own_tag_does_not_inherit_the_digest(platform):
    images = [container(platform, component)["image"] for component in ("decode", "router", "test")]
    assert images == [f"kvrelay:one@{DIGEST}", "kvrelay:cpu", "kvrelay:cpu"]
    untagged = rendered(REQUIRED | {"image.tag": "", "image.digest": DIGEST})
    assert container(untagged, "decode")["image"] == f"kvrelay@{DIGEST}"


def test_gpus_come_by_any_resource_name_or_by_claims(platform):
    assert container(platform, "prefill")["resources"] == {"limits": {"example.com/gpu": 2}}
    assert container(platform, "decode")["resources"] == {"claims": [{"name": "gpus"}]}
    assert pod(platform, "decode")["resourceClaims"][0]["resourceClaimTemplateName"] == "four-gpus"
    for pool, size in (("prefill", "2"), ("decode", "4")):
        env = variables(platform, pool)
        assert (env["KVRELAY_DEVICE"], env["KVRELAY_TENSOR_PARALLEL_SIZE"]) == ("cuda", size)


def test_workers_on_their_nodes_network_keep_dns_redis_and_ports_of_their_own():
    host = {"hostNetwork": True, "hostIPC": True}
    policy = {"nodeCidrs": ["192.0.2.0/24"], "egress": {"enabled": True}}
    objects = rendered(REQUIRED | {"prefill": host, "decode": host, "networkPolicy": policy})
    for pool, port in (("prefill", 7000), ("decode", 7002)):
        assert pod(objects, pool).items() >= (host | {"dnsPolicy": "ClusterFirstWithHostNet"}).items()
        worker = container(objects, pool)
        assert [one["hostPort"] for one in worker["ports"]] == [port, port + 1]
        assert worker["command"][-2:] == [f"--worker-port={port}", f"--health-port={port + 1}"]
        assert worker["livenessProbe"]["grpc"]["port"] == port + 1
        assert "/dev/shm" not in str(worker["volumeMounts"])
    nodes = {"ipBlock": {"cidr": "192.0.2.0/24"}}
    assert nodes in part(objects, "NetworkPolicy", "internal")["spec"]["ingress"][0]["from"]
    assert nodes in part(objects, "NetworkPolicy", "egress")["spec"]["egress"][0]["to"]


def test_probes_take_other_timings_and_a_rollout_waits_for_them(platform):
    router, prefill = container(platform, "router"), container(platform, "prefill")
    assert (router["startupProbe"]["periodSeconds"], router["startupProbe"]["failureThreshold"]) == (7, 258)
    assert router["readinessProbe"]["successThreshold"] == 2
    assert prefill["livenessProbe"] == {"grpc": {"port": 9001}, "timeoutSeconds": 10, "failureThreshold": 9}
    assert part(platform, "Deployment", "prefill")["spec"]["progressDeadlineSeconds"] > 7 * 1000 + 30 + 120


def test_a_budget_has_the_one_limit_that_was_given_last(platform):
    limits = {
        name: {key: value for key, value in one["spec"].items() if key.endswith("vailable")}
        for (kind, name), one in platform.items()
        if kind == "PodDisruptionBudget"
    }
    assert limits == {"chat-prefill": {"maxUnavailable": 0}, "chat-decode": {"minAvailable": "50%"}}


def test_whatever_calls_the_service_follows_its_port(platform):
    ports = platform["Service", "chat"]["spec"]["ports"]
    assert [(one["name"], one["port"], one["nodePort"]) for one in ports] == [
        ("http", 80, 30080),
        ("grpc", 9090, 30090),
    ]
    assert "http://chat:80" in container(platform, "test")["command"]
    paths = part(platform, "Ingress", "router")["spec"]["rules"][0]["http"]["paths"]
    assert [(one["path"], one["pathType"]) for one in paths] == [("/v1", "Prefix"), ("/tokenize", "Exact")]
    assert all(one["backend"]["service"] == {"name": "chat", "port": {"name": "http"}} for one in paths)
    assert part(platform, "HTTPRoute", "router")["spec"] == {
        "parentRefs": [{"name": "edge", "namespace": "gateways"}],
        "hostnames": ["*.example.com"],
        "rules": [
            {
                "matches": [{"path": {"type": "PathPrefix", "value": "/v1"}}],
                "timeouts": {"request": "0s"},
                "backendRefs": [{"name": "chat", "port": 80}],
            }
        ],
    }


def test_a_routes_own_rules_publish_only_the_api_unless_they_say_otherwise():
    rules = [{"timeouts": {"request": "10m"}}, {"matches": [{"path": {"value": "/tokenize"}}]}]
    objects = rendered(
        REQUIRED | {"httpRoute": {"enabled": True, "parentRefs": [{"name": "a"}], "rules": rules}}
    )
    made = part(objects, "HTTPRoute", "router")["spec"]["rules"]
    assert [[match["path"]["value"] for match in rule["matches"]] for rule in made] == [
        ["/v1"],
        ["/tokenize"],
    ]
    assert [rule.get("timeouts") for rule in made] == [{"request": "10m"}, None]


def test_egress_is_open_to_dns_and_to_the_hub_only_if_the_model_is_there(plain, platform):
    def ports(objects):
        rules = part(objects, "NetworkPolicy", "egress")["spec"]["egress"]
        return {port["port"] for rule in rules for port in rule.get("ports", [])}

    assert ("NetworkPolicy", "kvrelay-egress") not in plain
    assert ports(platform) == {53, 443, 4317}
    closed = REQUIRED | {"networkPolicy.egress.enabled": True}
    assert ports(rendered(closed | {"model.name": "org/model", "model.revision": "main"})) == {53, 443}
    own_redis = {"secrets.redisUrl": "url", "networkPolicy.egress.redis": [{"ports": [{"port": 6380}]}]}
    assert ports(rendered(closed | own_redis)) == {53, 6380}
    policy = part(platform, "NetworkPolicy", "egress")["spec"]
    assert policy["egress"][0] == {"to": [{"podSelector": policy["podSelector"]}]}
    for component in PODS:
        assert (
            policy["podSelector"]["matchLabels"].items()
            <= template(platform, component)["metadata"]["labels"].items()
        )


def test_the_dashboard_is_the_one_file_and_opens_on_its_own_release(platform):
    made = platform["ConfigMap", "chat-dashboard"]
    assert made["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert made["metadata"]["annotations"]["grafana_folder"] == "LLM"
    dashboard = json.loads(made["data"]["llm.chat.json"])
    source = json.loads((ROOT / "deploy/helm/kvrelay/files/dashboard.json").read_text())
    assert dashboard["panels"] == source["panels"]
    assert dashboard["uid"] != source["uid"]
    assert [one["current"]["value"] for one in dashboard["templating"]["list"][1:]] == ["llm", "chat"]
    elsewhere = {"enabled": True, "namespace": "grafana", "labels": {"boards": "yes"}}
    moved = rendered(REQUIRED | {"monitoring.dashboard": elsewhere})["ConfigMap", "llm.kvrelay-dashboard"][
        "metadata"
    ]
    assert (moved["namespace"], moved["labels"]["boards"]) == ("grafana", "yes")


def test_the_scrape_takes_other_timings(platform):
    [endpoint] = part(platform, "ServiceMonitor", "router")["spec"]["endpoints"]
    assert (endpoint["interval"], endpoint["scrapeTimeout"]) == ("1m", "20s")


def test_an_extra_object_is_a_template_only_as_a_string(platform):
    assert platform["PriorityClass", "serving"]["description"] == "{{ as written }}"
    assert platform["ConfigMap", "proxy"]["data"] == {"NO_PROXY": "chat-redis"}


def test_adapters_on_the_routers_alone_restart_no_worker(monkeypatch):
    enabled = REQUIRED | {"settings": {"enable-lora": True}}
    objects = rendered(enabled | {"router.settings": {"lora-modules": ["sql=/models/sql", "chat=some/chat"]}})
    monkeypatch.setenv("KVRELAY_LORA_MODULES", variables(objects, "router")["KVRELAY_LORA_MODULES"])
    assert Settings(model="m").lora_paths == {"sql": "/models/sql", "chat": "some/chat"}
    assert container(objects, "decode") == container(rendered(enabled), "decode")
