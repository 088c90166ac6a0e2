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


def _count(least: int) -> Schema:
    return {"type": "integer", "minimum": least}


def _defined(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _setting(field: Schema) -> Schema:
    """Only what decides whether a value is valid, so that rewording a setting leaves the file alone."""
    kinds = [kind for kind in field.get("anyOf", [field]) if kind.get("type") != "null"]
    checks = ("type", "enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
    kinds = [{check: kind[check] for check in checks if check in kind} for kind in kinds]
    return kinds[0] if len(kinds) == 1 else {"anyOf": kinds}


def values_schema() -> Schema:
    fields = Settings.model_json_schema()["properties"]
    settings = _only(**{name.replace("_", "-"): _setting(fields[name]) for name in sorted(fields)})
    pod = {
        "resources": _only(requests=_QUANTITIES, limits=_QUANTITIES),
        "nodeSelector": _LABELS,
        "tolerations": _OBJECTS,
    }
    member = pod | {
        "settings": _defined("settings"),
        "env": _OBJECTS,
        "affinity": _OBJECT,
        "podAnnotations": _LABELS,
    }
    pool = _only(
        replicas=_count(0),
        maxReplicas=_count(0),
        gpus=_count(0) | {"maximum": 64},
        maxSurge=_count(0),
        sharedMemory=_TEXT,
        runtimeClassName=_TEXT,
        **member,
    )
    values = _only(
        image=_only(
            repository=_TEXT,
            tag=_TEXT,
            pullPolicy={"enum": ["Always", "IfNotPresent", "Never"]},
            pullSecrets={"type": "array", "items": _TEXT},
        ),
        model=_only(name=_TEXT, revision=_TEXT, cacheClaim=_TEXT, startupSeconds=_count(1)),
        settings=_defined("settings"),
        secrets=_only(
            hubToken=_TEXT, apiKeys=_TEXT, tls=_TEXT, clusterTls=_TEXT, redisUrl=_TEXT, cluster=_TEXT
        ),
        router=_only(replicas=_count(1), **member),
        prefill=_defined("pool"),
        decode=_defined("pool"),
        throughput=_defined("pool"),
        redis=_only(image=_TEXT, **pod),
        env=_OBJECTS,
        volumes=_OBJECTS,
        volumeMounts=_OBJECTS,
        checkCapacity=_FLAG,
        service=_only(type={"enum": ["ClusterIP", "NodePort", "LoadBalancer"]}, annotations=_LABELS),
        ingress=_only(enabled=_FLAG, className=_TEXT, host=_TEXT, tlsSecret=_TEXT, annotations=_LABELS),
        networkPolicy=_only(enabled=_FLAG, clients=_OBJECTS),
        monitoring=_only(enabled=_FLAG, labels=_LABELS),
        autoscaling=_only(prometheusUrl=_TEXT, cooldownSeconds=_count(0) | {"maximum": 3600}),
        **{"global": _OBJECT},  # Helm adds it when this is another chart's dependency.
    )
    draft = {"$schema": "http://json-schema.org/draft-07/schema#"}
    return draft | values | {"definitions": {"pool": pool, "settings": settings}}


if __name__ == "__main__":
    SCHEMA_FILE.write_text(json.dumps(values_schema(), indent=2) + "\n")
