"""The wheel holds all that serving needs."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from tests.support.cluster import seeded
from tests.support.processes import serving


def test_a_wheel_installed_outside_the_checkout_serves(tiny, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=Path(__file__).parents[2],
        check=True,
    )
    venv.create(tmp_path / "env")
    [wheel], python = tmp_path.glob("*.whl"), tmp_path / "env/bin/python"
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel],
        check=True,
    )
    # Borrows the dependencies. PYTHONPATH ignores .pth files, so the checkout stays out of sight.
    env = os.environ | {"PYTHONPATH": sysconfig.get_path("purelib")}
    where = subprocess.check_output(
        [python, "-c", "import router; print(router.__file__)"], cwd=tmp_path, env=env, text=True
    )
    assert where.startswith(str(tmp_path))
    with serving(tiny, command=[tmp_path / "env/bin/kvrelay"], cwd=tmp_path, env=env) as server:
        assert len(server.client.generate("Hi", seeded(5)).token_ids) == 5
