"""Adapters through `kvrelay serve`, its API processes and `kvrelay batch`."""

import json

import httpx
import pytest

from tests.support.adapters import save_adapter
from tests.support.processes import FREE_PORTS, run, serving

pytestmark = pytest.mark.long


def test_a_bad_adapter_stops_the_start(tiny, tmp_path):
    adapter = save_adapter(tiny, tmp_path, r=32)
    done = run("serve", tiny, *FREE_PORTS, "--enable-lora", "--lora-modules", f"big={adapter}")
    assert done.returncode
    assert f"the adapter big: {adapter} has rank 32" in done.stderr


def test_every_api_process_follows_a_load_and_a_batch_notices_a_new_version(tiny, tmp_path):
    for seed, name in enumerate("ab"):
        save_adapter(tiny, tmp_path / name, seed=seed)
    flags = [
        "--enable-lora",
        "--lora-root",
        tmp_path,
        "--lora-modules",
        f"a={tmp_path}/a",
        "--api-server-count",
        2,
    ]
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"

    def batch(models, *more):
        bodies = [{"model": model, "prompt": "Hi", "max_tokens": 2} for model in models]
        rows = [
            {"custom_id": str(i), "method": "POST", "url": "/v1/completions", "body": body}
            for i, body in enumerate(bodies)
        ]
        source.write_text("\n".join(map(json.dumps, rows)))
        return run("batch", "-i", source, "-o", output, "--url", server.url, *more)

    with serving(tiny, *flags) as server:
        server.client.load_lora_adapter("b", "b")
        for _ in range(20):  # Each on a connection of its own.
            assert httpx.get(f"{server.url}/v1/models/b", trust_env=False).is_success
        assert "3 succeeded" in batch(["a", "", "b"]).stdout
        server.client.load_lora_adapter("b", "a", load_inplace=True)
        assert "holds replies of the adapter b" in batch(["a", "", "b", "b"]).stderr
        assert "4 succeeded" in batch(["a", "", "b", "b"], "--allow-weight-change").stdout
