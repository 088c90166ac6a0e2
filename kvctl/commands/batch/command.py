"""The flags and the last line of `kvrelay batch`."""

import asyncio
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from kvctl.commands.batch.results import Results, open_results
from kvctl.commands.client import ApiKey, CaCerts
from kvctl.commands.client_key import DEFAULT_URL, key_for_url
from kvrelay.errors import KvrelayError


def batch(
    input_file: Annotated[
        Path, typer.Option("-i", "--input-file", help="The requests, in OpenAI's batch JSONL format.")
    ],
    output_file: Annotated[
        Path, typer.Option("-o", "--output-file", help="The results; those already in it are kept.")
    ],
    url: Annotated[str, typer.Option(envvar="KVRELAY_URL", help="The router's HTTP address.")] = DEFAULT_URL,
    concurrency: Annotated[int, typer.Option(min=1, help="Requests in flight.")] = 256,
    retry_seconds: Annotated[
        int, typer.Option(min=0, help="Stop when requests fail and none is answered for this long.")
    ] = 60,
    allow_weight_change: Annotated[
        bool,
        typer.Option("--allow-weight-change", help="Go on although the weights or an adapter have changed."),
    ] = False,
    api_key: ApiKey = None,
    ca_certs: CaCerts = None,
) -> None:
    """Run a file of requests. After any interruption, the same command resumes it."""
    # Late, so that the other commands start without httpx.
    from kvctl.commands.batch.run import Run
    from kvctl.commands.batch.server import Server

    started, server = time.monotonic(), Server(url, key_for_url(api_key, url), ca_certs, retry_seconds)
    with open_results(output_file, input_file, mixes_weights=allow_weight_change) as results:
        try:
            interruption = asyncio.run(Run(input_file, results, server).finish(concurrency))
        except KvrelayError as error:
            results.check_files()  # Otherwise the count of saved rows might be false.
            raise KvrelayError(f"{error}; {_how_to_resume(results)}") from error
    if interruption:
        print(f"interrupted; {_how_to_resume(results)}", file=sys.stderr)
        raise typer.Exit(128 + interruption)
    print(
        f"{results.total} row(s) in {output_file}: {results.total - results.failed} succeeded, "
        f"{results.failed} failed ({results.resumed} from earlier runs, {time.monotonic() - started:.1f} s)"
    )


def _how_to_resume(results: Results) -> str:
    return f"{results.done} of {results.total} row(s) are saved, run the command again to resume"
