"""The commands that talk to a running cluster."""

import json
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from kvctl.commands.client_key import key_for_router
from kvrelay import (
    Client,
    DeadlineExceededError,
    InvalidRequestError,
    Message,
    Prompt,
    SamplingParams,
    UnavailableError,
)
from kvrelay.calls import DEFAULT_ADDRESS

Address = Annotated[
    str, typer.Option(envvar="KVRELAY_ADDRESS", help="The router's gRPC address, or several with commas.")
]
MaxTokens = Annotated[
    int | None, typer.Option(help="The longest reply; by default, what the context allows.")
]
ApiKey = Annotated[str | None, typer.Option(help="The key, if the router has keys; or set KVRELAY_API_KEY.")]
Tls = Annotated[bool, typer.Option("--tls", envvar="KVRELAY_TLS", help="Connect with TLS.")]
CaCerts = Annotated[
    Path | None, typer.Option(envvar="KVRELAY_CA_CERTS", help="Connect with TLS, trusting this PEM file.")
]
Temperature = Annotated[float | None, typer.Option(help="0 is greedy.")]
TopK = Annotated[int | None, typer.Option(help="Keep this many likely tokens; 0 keeps all.")]
TopP = Annotated[
    float | None, typer.Option(help="Keep the likely tokens that make up this much probability.")
]
MinP = Annotated[float | None, typer.Option(help="Drop tokens below this share of the top probability.")]
Seed = Annotated[int | None, typer.Option(help="The same seed gives the same reply.")]

_STATUS_COLUMNS = {
    "Worker": "{id}",
    "State": "{state}",
    "PID": "{pid}",
    "Device": "{device}",
    "Ranks": "{tensor_parallel_size}",
    "Running": "{running}",
    "Waiting": "{waiting}",
    "Blocks": "{kv_blocks_used}/{kv_blocks_total}",
    "Host/disk": "{host_blocks_cached}/{disk_blocks_cached}",
    "Prompt": "{prompt_tokens_computed}",
    "Output": "{tokens_generated}",
    "KV out/in": "{sent_mb:.0f}/{received_mb:.0f} MB",
    "Via": "{kv_transport}",
}


def generate(
    prompt: Annotated[str, typer.Argument(help="The text to continue; - reads standard input.")],
    max_tokens: Annotated[int, typer.Option(help="The longest reply.")] = 128,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    seed: Seed = None,
    stop: Annotated[list[str] | None, typer.Option(help="End before this text; may be repeated.")] = None,
    ignore_eos: Annotated[
        bool, typer.Option("--ignore-eos", help="Go on past an end-of-sequence token.")
    ] = False,
    address: Address = DEFAULT_ADDRESS,
    api_key: ApiKey = None,
    tls: Tls = False,
    ca_certs: CaCerts = None,
) -> None:
    """Continue a text."""
    params = SamplingParams(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        seed=seed,
        stop=stop or (),
        ignore_eos=ignore_eos,
    )
    with _connect(address, api_key, ca_certs or tls) as client:
        _print_reply(client, sys.stdin.read() if prompt == "-" else prompt, params)


def chat(
    message: Annotated[
        str | None, typer.Argument(help="Ask this and exit; without it, converse until Ctrl-D.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    seed: Seed = None,
    address: Address = DEFAULT_ADDRESS,
    api_key: ApiKey = None,
    tls: Tls = False,
    ca_certs: CaCerts = None,
) -> None:
    """Talk to the model through its chat template."""
    params = SamplingParams(
        max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, seed=seed
    )
    history: list[Message] = [{"role": "system", "content": system}] if system else []
    with _connect(address, api_key, ca_certs or tls) as client:
        if message is not None:
            _print_reply(client, [*history, {"role": "user", "content": message}], params)
            return
        opening = len(history)
        for line in _typed_lines():
            if line == "/clear":
                del history[opening:]
                continue
            question = {"role": "user", "content": line}
            try:
                history += [
                    question,
                    {"role": "assistant", "content": _print_reply(client, [*history, question], params)},
                ]
            except InvalidRequestError as error:
                print(f"error: {error} (the conversation is kept; /clear forgets it)", file=sys.stderr)


def status(
    as_json: Annotated[bool, typer.Option("--json", help="Print what GET /status gives.")] = False,
    address: Address = DEFAULT_ADDRESS,
    api_key: ApiKey = None,
    tls: Tls = False,
    ca_certs: CaCerts = None,
) -> None:
    """Show the workers, their load, and the tokens and KV that each has handled."""
    with _connect(address, api_key, ca_certs or tls) as client:
        report = client.status(timeout=10)
    if as_json:
        print(json.dumps(report, indent=2))
        return
    print("{placement} placement, {requests} request(s), {queued} queued".format(**report))
    table = Table(*_STATUS_COLUMNS, box=None, padding=(0, 1, 0, 0))
    for worker in report["workers"]:
        megabytes = {
            "sent_mb": worker["kv_bytes_sent"] / 1e6,
            "received_mb": worker["kv_bytes_received"] / 1e6,
        }
        table.add_row(*(cell.format(**worker, **megabytes) for cell in _STATUS_COLUMNS.values()))
    Console(markup=False, width=200).print(table)


def drain(
    worker: Annotated[str, typer.Argument(help="Its id, as `kvrelay status` shows it.")],
    address: Address = DEFAULT_ADDRESS,
    api_key: ApiKey = None,
    tls: Tls = False,
    ca_certs: CaCerts = None,
) -> None:
    """Migrate a worker's sequences to the others, and wait for it to exit."""
    with _connect(address, api_key, ca_certs or tls) as client:
        client.drain(worker)
    print(f"{worker} has left")


@contextmanager
def _connect(address: str, api_key: str | None, tls: Path | bool) -> Iterator[Client]:
    with Client(address, api_key=key_for_router(api_key), tls=tls) as client:
        try:
            client.status(timeout=10)
        except (UnavailableError, DeadlineExceededError):
            how = "with TLS and a certificate that is trusted" if tls else "without TLS"
            raise UnavailableError(
                f"no router answers at {address}; is `kvrelay serve` running, {how}?"
            ) from None
        yield client


def _typed_lines() -> Iterator[str]:
    try:
        while True:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line
    except EOFError:
        return


def _print_reply(client: Client, prompt: Prompt, params: SamplingParams) -> str:
    texts, tokens, is_cut_off = [], 0, False
    with closing(client.stream(prompt, params)) as parts:
        for part in parts:
            texts.append(part.text)
            tokens, is_cut_off = tokens + len(part.token_ids), is_cut_off or part.finish_reason == "length"
            print(part.reasoning, end="", file=sys.stderr, flush=True)
            print(part.text, end="", flush=True)
    print(flush=True)
    if is_cut_off:
        why = "raise --max-tokens for more" if tokens == params.max_tokens else "the model's context is full"
        print(f"cut off at {tokens} token{'s' * (tokens != 1)}; {why}", file=sys.stderr)
    return "".join(texts)
