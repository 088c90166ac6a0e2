"""Runs the tests that start Ray, each file in a network namespace that has only loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.models import save_tiny_model
from tests.support.processes import PACED, in_namespaces, program


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(name, marks=pytest.mark.long) for name in ("on_three_nodes", "on_scaling_routers")),
        "on_a_local_ray",
    ],
)
def test_in_a_namespace(name, tmp_path):
    namespace = in_namespaces("net")
    # Without this file in its home, a Ray head asks cloud metadata addresses where it runs.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    (model := tmp_path / "tiny").mkdir()
    save_tiny_model(model, max_position_embeddings=2048)
    own = {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0", "HF_HUB_OFFLINE": "1", "TINY": str(model)}
    # With its own process ids, whatever it started ends with it.
    namespace += ["--pid", "--mount-proc", "--kill-child"]
    script = f'{program("ip")} link set lo up && "$@"'
    tests = ["pytest", "-x", "--noconftest", "--durations=0", Path(__file__).with_name(f"{name}.py")]
    command = [*namespace, "sh", "-c", script, "sh", sys.executable, "-m", *tests]
    assert subprocess.run(command, env=os.environ | PACED | own).returncode == 0
