"""`python switched_worker.py FOLDER ARGUMENTS` is `kvrelay ARGUMENTS`, with faults that files switch on.

slow    each step takes longer, so that streams outlast a fault
stuck   a step never ends
held    each move stops after its first header, and leaves a file `holding-CARRIER`
"""

import asyncio
import sys
import threading
import time
from pathlib import Path

from kvctl.cli import main
from kvctl.environment import prepare_worker


def add_step_switches(switches):
    from kvengine.runners.host import HostRunner

    launch = HostRunner.launch

    def switched_launch(runner, plan):
        if (switches / "stuck").exists():
            threading.Event().wait()
        if (switches / "slow").exists():
            time.sleep(0.1)
        return launch(runner, plan)

    HostRunner.launch = switched_launch


def add_move_switch(switches, carrier):
    push = carrier.push

    async def switched_push(sender, data):
        while (switches / "held").exists():
            (switches / f"holding-{carrier.__name__}").touch()
            await asyncio.sleep(0.01)
        await push(sender, data)

    carrier.push = switched_push


if __name__ == "__main__":
    prepare_worker(1, 1, "127.0.0.1")  # It must come before torch is imported.
    from kvtransfer.carriers import CARRIERS

    add_step_switches(folder := Path(sys.argv.pop(1)))
    for kind in {sender for sender, _ in CARRIERS.values()}:
        add_move_switch(folder, kind)
    main()
