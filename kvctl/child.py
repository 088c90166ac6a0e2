"""The entry point of a supervised process: `python -m kvctl.child router|prefill|decode`.

It talks to its supervisor in lines of JSON. Standard input brings its `Launch`, then news of the
workers. Standard output carries its addresses, or why it cannot start. When standard input
closes, because the supervisor has stopped or was killed, the process exits.
"""

import json
import logging
import os
import queue
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from pydantic import BaseModel

from kvrelay.errors import StartupError
from kvrelay.logs import configure_logs
from kvrelay.settings import Settings


class Launch(BaseModel):
    settings: Settings
    folder: Path
    # The rest is for workers.
    memory_bytes: int = 0
    cores: int = 1
    board_descriptor: int | None = None  # Set if the workers share those cores.
    workers: int = 1
    index: int = 0  # Among the workers.


class Supervisor:
    """The child's end of the conversation."""

    def __init__(self) -> None:
        # Whatever a library prints must not end up among the messages.
        self._out = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._listen, name="supervisor", daemon=True).start()

    def tell(self, **message: str) -> None:
        print(json.dumps(message), file=self._out)

    def receive(self) -> Any:
        return self._inbox.get()

    def _listen(self) -> NoReturn:
        for line in sys.stdin:
            self._inbox.put(json.loads(line))
        os._exit(0)


def _entry_point(kind: str) -> Callable[[str, Launch, Supervisor], None]:
    """Imports only what this kind of process needs."""
    if kind == "router":
        # transformers imports torch if it can, which would cost the router 200 MB and two seconds.
        sys.modules["torch"] = None  # type: ignore[assignment]
        from kvctl.router_process import run_router

        return run_router
    from kvctl.worker_process import run_worker

    return run_worker


def main(kind: str) -> NoReturn:
    supervisor = Supervisor()
    try:
        launch = Launch.model_validate(supervisor.receive())
        configure_logs(kind, launch.settings)
        _entry_point(kind)(kind, launch, supervisor)
    except StartupError as error:
        supervisor.tell(error=str(error))
    except Exception:
        logging.exception("stopped by an error")
    os._exit(1)  # Threads that are blocked on a pipe would hold up a normal exit.


if __name__ == "__main__":
    main(sys.argv[1])
