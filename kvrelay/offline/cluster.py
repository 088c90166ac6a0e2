"""`kvrelay serve` as a child of a script."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections import deque
from contextlib import suppress
from typing import IO

import yaml

from kvrelay.errors import StartupError
from kvrelay.settings import OWNER_VARIABLE, Settings

_STOPPING_SECONDS = 60


class OwnCluster:
    """It also stops by itself when this process has ended, however that happens."""

    def __init__(self, settings: Settings) -> None:
        self._owner, last_lines = os.getpid(), deque[str](maxlen=20)
        # The settings already have those of the environment.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("KVRELAY_")}
        with tempfile.NamedTemporaryFile(
            "w", encoding="utf-8", suffix=".yaml"
        ) as config:  # Only its owner can read the key.
            yaml.safe_dump(settings.model_dump(mode="json", exclude_unset=True), config)
            config.flush()
            self._process = process = subprocess.Popen(
                [sys.executable, "-P", "-m", "kvctl", "serve", "--config", config.name],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=environment | {OWNER_VARIABLE: str(self._owner)},
                text=True,
                errors="replace",
                start_new_session=True,  # Ctrl-C is for the script, which may catch it and go on.
            )
            assert process.stdout
            relay = threading.Thread(target=_relay, args=(process.stderr, last_lines), daemon=True)
            relay.start()
            try:
                with process.stdout:
                    ready = re.search(r" at (\S+) and grpc://(\S+) after", process.stdout.readline())
            except BaseException:
                process.kill()
                raise
        if not ready:
            self.stop()
            relay.join(1)
            causes = [line.removeprefix("error: ") for line in last_lines if line.startswith("error: ")]
            raise StartupError(
                causes[-1].strip() if causes else f"the cluster ended with {process.returncode}"
            )
        self.url, self.address = ready.groups()

    def stop(self) -> None:
        if os.getpid() != self._owner:  # A fork, such as a data loader's, is ending.
            return
        self._process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOPPING_SECONDS)
        self._process.kill()
        self._process.wait()


def _relay(logs: IO[str], last_lines: deque[str]) -> None:
    """By `sys.stderr`, so that a notebook shows them."""
    with logs:
        for line in logs:
            last_lines.append(line)
            with suppress(OSError, ValueError):  # The cluster would block if nobody read on.
                sys.stderr.write(line)
