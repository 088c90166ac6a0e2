"""Writes the chart's values.schema.json, with kvrelay's settings taken from `Settings`: `make schema`."""

import json
from pathlib import Path
from typing import Any

from kvrelay.settings import Settings

Schema = dict[str, Any]

SCHEMA_FILE = Path(__file__).parent / "kvrelay" / "values.schema.json"

_TEXT, _FLAG = {"type": "string"}, {"type": "boolean"}
_LABELS = {"type": "object", "additionalProperties": _TEXT}
_QUANTITIES = {"type": "object", "additionalProperties": {"type": ["string", "number"]}}
# Kubernetes' own types, whose insides the API server checks.
_OBJECT = {"type": "object"}
_OBJECTS = {"type": "array", "items": _OBJECT}


def _only(**properties: Schema) -> Schema:
    return {"type": "object", "additionalProperties": False, "properties": properties}


def _list(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def _fields(names: str, required: str = "") -> Schema:
    """One of Kubernetes' types, by its fields' names alone. Some clients drop a misspelt field unsaid."""
    schema = _only(**{name: {} for name in f"{required} {names}".split()})
    return schema | {"required": required.split()} if required else schema


def _matching(pattern: str) -> Schema:
    """Or empty, which means unset."""
    return _TEXT | {"pattern": f"^({pattern})?$"}


def _port(least: int = 1) -> Schema:
    return _count(least) | {"maximum": 65535}


def _count(least: int) -> Schema:
    return {"type": "integer", "minimum": least}


def _defined(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _setting(field: Schema) -> Schema:
    """Only what decides whether a value is valid, so that rewording a setting leaves the file alone."""
    kinds = [kind for kind in field.get("anyOf", [field]) if kind.get("type") != "null"]
    checks = ("type", "enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
    kinds = [{check: kind[check] for check in checks if check in kind} for kind in kinds]
    for kind in kinds:
        if kind.get("type") == "array":
            kind["items"] = {"type": ["string", "integer"]}  # They are joined with commas.
        if kind.get("type") in ("array", "object"):
            kind["type"] = [kind["type"], "string"]  # As its flag takes it.
    return kinds[0] if len(kinds) == 1 else {"anyOf": kinds}


def _pod_types() -> dict[str, Schema]:
    """Values that both the top level and a component take."""
    either_context = "runAsUser runAsGroup runAsNonRoot seccompProfile appArmorProfile seLinuxOptions"
    timings = {"initialDelaySeconds": _count(0)} | dict.fromkeys(
        ("periodSeconds", "timeoutSeconds", "failureThreshold"), _count(1)
    )
    pods = {"anyOf": [_count(0), _TEXT | {"pattern": "^[0-9]+%$"}]}
    return {
        "podSecurityContext": _fields(
            f"{either_context} fsGroup fsGroupChangePolicy supplementalGroups supplementalGroupsPolicy "
            "seLinuxChangePolicy sysctls"
        ),
        "securityContext": _fields(
            f"{either_context} allowPrivilegeEscalation capabilities privileged procMount "
            "readOnlyRootFilesystem"
        ),
        "envFrom": _list(_fields("configMapRef secretRef prefix")),
        "containers": _list(_OBJECT | {"required": ["name", "image"]}),
        "topologySpreadConstraints": _list(
            _fields(
                "labelSelector matchLabelKeys minDomains nodeAffinityPolicy nodeTaintsPolicy",
                required="topologyKey maxSkew whenUnsatisfiable",
            )
        ),
        "probe": _only(**timings),
        "readinessProbe": _only(**timings, successThreshold=_count(1)),
        "podDisruptionBudget": _only(
            enabled=_FLAG,
            minAvailable=pods,
            maxUnavailable=pods,
            unhealthyPodEvictionPolicy={"enum": ["AlwaysAllow", "IfHealthyBudget"]},
        ),
    }


def _networking() -> dict[str, Schema]:
    path = _only(
        path=_TEXT | {"pattern": "^/"}, pathType={"enum": ["Prefix", "Exact", "ImplementationSpecific"]}
    )
    egress_rules = _list(_fields("to ports") | {"minProperties": 1})  # An empty rule allows everything.
    return {
        "service": _only(
            type={"enum": ["ClusterIP", "NodePort", "LoadBalancer"]},
            annotations=_LABELS,
            port=_port(),
            grpcPort=_port(),
            nodePort=_port(0),
            grpcNodePort=_port(0),
        ),
        "ingress": _only(
            enabled=_FLAG,
            className=_TEXT,
            host=_TEXT,
            tlsSecret=_TEXT,
            annotations=_LABELS,
            paths=_list(path | {"required": ["path"]}),
        ),
        "httpRoute": _only(
            enabled=_FLAG,
            annotations=_LABELS,
            parentRefs=_list(_fields("namespace sectionName port group kind", required="name")),
            hostnames=_list(_TEXT),
            rules=_list(_fields("name matches filters timeouts retry sessionPersistence")),
        ),
        "networkPolicy": _only(
            enabled=_FLAG,
            clients=_OBJECTS,
            nodeCidrs=_list(_TEXT | {"pattern": "^[0-9a-fA-F:.]+/[0-9]+$"}),
            egress=_only(enabled=_FLAG, hub=_FLAG, redis=egress_rules, extraRules=egress_rules),
        ),
    }


def values_schema() -> Schema:
    fields = Settings.model_json_schema()["properties"]
    settings = _only(**{name.replace("_", "-"): _setting(fields[name]) for name in sorted(fields)})
    image = {
        "repository": _TEXT,
        "tag": _TEXT,
        "digest": _matching("sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}"),
        "pullPolicy": {"enum": ["Always", "IfNotPresent", "Never"]},
    }
    for_any_pod = {
        "podLabels": _LABELS,
        "podAnnotations": _LABELS,
        "podSecurityContext": _defined("podSecurityContext"),
        "securityContext": _defined("securityContext"),
        "priorityClassName": _TEXT,
        "schedulerName": _TEXT,
        "nodeSelector": _LABELS,
        "tolerations": _OBJECTS,
        "affinity": _OBJECT,
    }
    for_members = for_any_pod | {
        "settings": _defined("settings"),
        "env": _OBJECTS,
        "envFrom": _defined("envFrom"),
        "volumes": _OBJECTS,
        "volumeMounts": _OBJECTS,
        "initContainers": _defined("containers"),
        "sidecars": _defined("containers"),
        "topologySpreadConstraints": _defined("topologySpreadConstraints"),
        "startupProbe": _defined("probe"),
        "readinessProbe": _defined("readinessProbe"),
        "livenessProbe": _defined("probe"),
        "podDisruptionBudget": _defined("podDisruptionBudget"),
    }
    amounts = {"requests": _QUANTITIES, "limits": _QUANTITIES}
    gpu_resource = _matching("[a-z0-9.-]+/[A-Za-z0-9._-]+")
    name = _matching("[a-z]([a-z0-9-]{0,61}[a-z0-9])?")  # As a Service's must be.
    duration = _matching("([0-9]+(ms|s|m|h))+")
    pool = _only(
        replicas=_count(0),
        maxReplicas=_count(0),
        gpus=_count(0) | {"maximum": 64},
        gpuResourceName=gpu_resource,
        maxSurge=_count(0),
        sharedMemory=_TEXT,
        kvDisk=_fields("emptyDir ephemeral hostPath persistentVolumeClaim csi nfs") | {"maxProperties": 1},
        runtimeClassName=_TEXT,
        image=_only(**image),
        resources=_only(**amounts, claims=_list(_fields("request", required="name"))),
        resourceClaims=_list(_fields("resourceClaimName resourceClaimTemplateName", required="name")),
        hostNetwork=_FLAG,
        hostIPC=_FLAG,
        containerPorts=_only(worker=_port(1024), health=_port(1024)),  # Lower ones need root.
        **for_members,
    )
    values = _only(
        image=_only(**image, pullSecrets=_list(_TEXT)),
        model=_only(name=_TEXT, revision=_TEXT, cacheClaim=_TEXT, startupSeconds=_count(1)),
        persistence=_only(
            enabled=_FLAG,
            size=_TEXT,
            storageClass=_TEXT,
            accessModes=_list({"enum": ["ReadWriteMany", "ReadWriteOnce"]}),  # Several Pods write to it.
            annotations=_LABELS,
        ),
        secrets=_only(
            hubToken=_TEXT, apiKeys=_TEXT, tls=_TEXT, clusterTls=_TEXT, redisUrl=_TEXT, cluster=_TEXT
        ),
        router=_only(
            replicas=_count(1),
            maxReplicas=_count(0),
            targetUtilization={"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
            image=_only(**image),
            resources=_only(**amounts),
            **for_members,
        ),
        prefill=_defined("pool"),
        decode=_defined("pool"),
        throughput=_defined("pool"),
        redis=_only(image=_TEXT, resources=_only(**amounts), **for_any_pod),
        **for_members,
        gpuResourceName=gpu_resource,
        nameOverride=name,
        fullnameOverride=name,
        commonLabels=_LABELS,
        commonAnnotations=_LABELS,
        serviceAccount=_only(create=_FLAG, name=_TEXT, annotations=_LABELS, automount=_FLAG),
        extraObjects=_list({"type": ["object", "string"], "required": ["apiVersion", "kind", "metadata"]}),
        checkCapacity=_FLAG,
        **_networking(),
        monitoring=_only(
            enabled=_FLAG,
            labels=_LABELS,
            interval=duration,
            scrapeTimeout=duration,
            dashboard=_only(enabled=_FLAG, namespace=_TEXT, labels=_LABELS, annotations=_LABELS),
        ),
        autoscaling=_only(prometheusUrl=_TEXT, cooldownSeconds=_count(0) | {"maximum": 3600}),
        **{"global": _OBJECT},  # Helm adds it when this is another chart's dependency.
    )
    draft = {"$schema": "http://json-schema.org/draft-07/schema#"}
    return draft | values | {"definitions": {"pool": pool, "settings": settings} | _pod_types()}


if __name__ == "__main__":
    SCHEMA_FILE.write_text(json.dumps(values_schema(), indent=2) + "\n")
