"""`python -m kvbench.chaos`"""

import argparse
import logging
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from kvbench import chaos
from kvbench.chaos.run import run_chaos
from kvrelay.errors import StartupError


def main() -> int:
    parser = argparse.ArgumentParser("python -m kvbench.chaos", description=chaos.__doc__)
    parser.add_argument("--requests", type=int, default=2000, help="default: %(default)s")
    parser.add_argument("--faults", type=int, default=50, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="chooses the requests and the faults")
    parser.add_argument(
        "--namespaces", action="store_true", help="give each process a network namespace (needs root)"
    )
    parser.add_argument(
        "--width",
        dest="tp_size",
        type=int,
        choices=[1, 2, 4],
        default=1,
        help="ranks in each worker; above 1, they are hit too",
    )
    parser.add_argument("worker_flags", nargs="*", help="for every worker, after --")
    options = parser.parse_args()
    if not 1 <= options.faults <= options.requests:
        parser.error("--faults must be from 1 to --requests")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    for ending in (signal.SIGTERM, signal.SIGHUP):  # So that these clean up too.
        signal.signal(ending, signal.default_int_handler)
    folder = Path(tempfile.mkdtemp(prefix="kvrelay-chaos-"))
    try:
        report = run_chaos(folder, **vars(options))
    except StartupError as error:
        shutil.rmtree(folder)
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(f"Interrupted. The logs are in {folder}")
    print(report)
    if report.problems:
        print(f"The logs are in {folder}")
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
