"""The entry point of a supervised process: `python -m kvctl.child router|POOL`.

It talks to its supervisor in lines of JSON. Standard input brings its `Launch`, then news of the
workers. Standard output carries its addresses, or why it cannot start. When standard input
closes, because the supervisor has stopped or was killed, the process exits.
"""

import asyncio
import json
import os
import queue
import sys
import threading
from typing import Any, NoReturn

from kvctl.processes.environment import exiting, prepare_router, prepare_worker
from kvctl.processes.launch import Launch
from kvrelay.errors import StartupError
from kvrelay.logs import configure_logs


class Supervisor:
    """The child's end of the conversation."""

    def __init__(self) -> None:
        # Whatever a library prints must not end up among the messages.
        self._out = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._listen, name="supervisor", daemon=True).start()

    def tell(self, **message: object) -> None:
        print(json.dumps(message), file=self._out)

    def receive(self) -> Any:
        return self._inbox.get()

    def _listen(self) -> NoReturn:
        for line in sys.stdin:
            self._inbox.put(json.loads(line))
        os._exit(0)


def _run_router(launch: Launch, supervisor: Supervisor) -> None:
    prepare_router()
    from kvctl.processes.router_process import run_router

    async def find_workers(router: Any) -> None:
        addresses, others = await asyncio.to_thread(supervisor.receive)
        router.connect(addresses, others)
        await router.wait_for_workers(len(addresses))
        supervisor.tell(**router.urls)
        while True:
            router.connect(*await asyncio.to_thread(supervisor.receive))
            if launch.answers:
                supervisor.tell(**router.facts())

    run_router(launch, find_workers)


def _run_worker(role: str, launch: Launch, supervisor: Supervisor) -> None:
    prepare_worker(launch)
    from kvctl.processes.worker_process import run_worker

    async def announce(address: str, weights_id: str) -> None:
        supervisor.tell(address=address, weights_id=weights_id)

    run_worker(role, launch, announce)


def main(kind: str) -> None:
    supervisor = Supervisor()
    with exiting():
        launch = Launch.model_validate(supervisor.receive())
        is_numbered = launch.shared and launch.settings.log_format != "json"  # JSON has the process id.
        configure_logs(f"{kind} {launch.index}" if is_numbered else kind, launch.settings)
        try:
            _run_router(launch, supervisor) if kind == "router" else _run_worker(kind, launch, supervisor)
        except StartupError as error:
            supervisor.tell(error=str(error))
            sys.exit(1)


if __name__ == "__main__":
    main(sys.argv[1])
