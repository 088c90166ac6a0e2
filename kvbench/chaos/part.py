"""One process of a cluster, which can be started again in the same place."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from kvbench.chaos.sites import Site


class Part:
    def __init__(
        self, name: str, site: Site, command: Sequence[object], environment: Mapping[str, str], logs: Path
    ) -> None:
        self.name, self.site, self.log = name, site, logs / f"{name}.log"
        self._command, self._environment = [*site.launcher, *map(str, command)], {**os.environ, **environment}
        self.start()

    @property
    def address(self) -> str:
        return f"{self.site.host}:{self.site.public_port}"

    @property
    def is_running(self) -> bool:
        return self.process.poll() is None

    def start(self, *more_flags: str) -> None:
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [*self._command, *more_flags],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._environment,
                start_new_session=True,  # Ctrl-C is for whoever cleans up.
            )

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
