"""`up`, `scale`, `status` and `down`, for the command line and for Python."""

import logging
import os
import re
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import AuthenticationError, RayError

from kvctl.ray import actors, local, store
from kvctl.ray.controller import Controller
from kvctl.ray.deployment import Deployment, Kind, check_options
from kvctl.ray.nodes import HEAD, check_room
from kvrelay.config import merge_settings, read_config
from kvrelay.credentials import made_api_key
from kvrelay.errors import StartupError, UnavailableError
from kvrelay.files import read_text
from kvrelay.network import Network
from kvrelay.settings import Settings
from kvrelay.tls import Identity
from router.limits.access import check_keys
from router.text.formats import check_parser_names

Status = dict[str, Any]
Progress = Callable[[Status], None]

# Old and new members could not serve side by side if these differed.
_FIXED: dict[str, Callable[[Settings], object]] = {
    "served model name": lambda settings: settings.public_name,
    "cluster token": lambda settings: settings.cluster_token,
    "choice of cluster TLS": lambda settings: bool(settings.cluster_certfile),
}
_POLL_SECONDS = 0.25
_ANSWER_SECONDS = 60


def up(
    config: str | Path | None = None,
    *,
    ray_options: dict[str, Any] | None = None,
    name: str = "default",
    address: str | None = None,
    wait: bool = True,
    progress: Progress | None = None,
    **settings: Any,
) -> Status:
    """Starts a deployment, or rolls a running one over. `ray_options` stands for the file's `ray` section.

    If no `address` is given and no Ray runs on this machine, it starts one that `down` will stop.
    """
    of_file = read_config(Path(config) if config else None)  # Once, since it may be a pipe.
    checked = merge_settings(settings, of_file)
    options = check_options(ray_options or of_file.get("ray") or {})
    _check_files(checked)
    if key := made_api_key(checked):  # Here, or the routers on each node would make a different one.
        checked.api_key = [key]
    options.env = {key: os.environ[key] for key in ["HF_TOKEN"] if key in os.environ} | options.env
    _connect(name, address, may_start=True)
    try:
        running, members = store.load(name), _members(name)
        token = running.settings.cluster_token if running else secrets.token_hex()
        checked.cluster_token = checked.cluster_token or token
        if running and any(member["state"] == "ready" and member["kind"] != "router" for member in members):
            for what, of in _FIXED.items():
                if of(checked) != of(running.settings):
                    raise StartupError(
                        f"{name!r} runs with another {what}; take it down first, or use --name"
                    )
        has_gpus = "GPU" in ray.cluster_resources()
        deployment = Deployment.of(checked, options, has_gpus=has_gpus, running=running)
        # Only weights that are being served bind the workers to come.
        serving = {one["name"].split("-")[1] for one in members if one["state"] == "ready"}
        store.forget_weights(name, but=serving)
        _apply(name, deployment)
    except StartupError:
        local.stop_if_unused()
        raise
    return _await(name, progress, until_settled=wait)


def scale(
    *,
    prefill: int | None = None,
    decode: int | None = None,
    throughput: int | None = None,
    routers: int | None = None,
    name: str = "default",
    address: str | None = None,
    wait: bool = True,
    progress: Progress | None = None,
) -> Status:
    counts: dict[Kind, int | None] = {
        "prefill": prefill,
        "decode": decode,
        "throughput": throughput,
        "router": routers,
    }
    _connect(name, address)
    _apply(name, _running(name).scaled({kind: count for kind, count in counts.items() if count is not None}))
    return _await(name, progress, until_settled=wait)


def status(*, name: str = "default", address: str | None = None) -> Status:
    _connect(name, address)
    return _await(name, None, until_settled=False)


def down(*, name: str = "default", address: str | None = None) -> None:
    """Lets streams finish, for up to `--drain-seconds`. If it is interrupted, call it again."""
    _connect(name, address)
    deployment = _running(name, even_if_stopping=True)
    store.save(name, deployment.model_copy(update={"is_stopping": True}))
    seconds = deployment.settings.drain_seconds + 5
    while controller := actors.find(name).get(actors.CONTROLLER):
        ray.kill(controller)
        time.sleep(_POLL_SECONDS)
    members = actors.find(name)
    # One that waits for a node would never answer.
    asked = {handle.report.remote(): member for member, handle in members.items()}
    alive = [asked[answer] for answer in _answered(list(asked), 2)]
    _answered([members[member].drain.remote() for member in alive if member.startswith("router")], seconds)
    _answered([members[member].stop.remote() for member in alive], 5)
    while members := actors.find(name):
        for handle in members.values():
            ray.kill(handle)
        time.sleep(_POLL_SECONDS)
    actors.free_groups(name)
    store.delete(name)
    local.stop_if_unused()


def _answered(calls: list[Any], seconds: float) -> list[Any]:
    return ray.wait(calls, num_returns=len(calls), timeout=seconds)[0] if calls else []


def _connect(name: str, address: str | None, *, may_start: bool = False) -> None:
    if not re.fullmatch(r"[\w.-]{1,64}", name):
        raise StartupError(f"name = {name!r}: use up to 64 letters, digits, dots, dashes and underscores")
    if ray.is_initialized():
        return
    address = address or os.environ.get("RAY_ADDRESS")
    if address and not re.fullmatch(r"auto|[^/]+:\d{1,5}", address):
        raise StartupError(f"address = {address!r}: give the head's HOST:PORT, on one of the cluster's nodes")
    try:
        head = address if address and address != "auto" else local.find(may_start=may_start)
        host, _, port = head.rpartition(":")
        socket.create_connection(
            (host.strip("[]"), int(port)), timeout=5
        ).close()  # Ray would try for minutes.
        ray.init(head, log_to_driver=False, logging_level=logging.ERROR)
    except AuthenticationError as error:
        raise StartupError(str(error)) from None
    except OSError:
        raise UnavailableError(f"no Ray cluster answers {f'at {address}' if address else 'here'}") from None


def _check_files(settings: Settings) -> None:
    """A router that cannot start would find out only once its predecessor had gone."""
    check_keys(settings)
    check_parser_names(settings)
    Network(settings)
    if settings.ssl_certfile and settings.ssl_keyfile:
        Identity(settings.ssl_certfile, settings.ssl_keyfile)
    if settings.chat_template:
        read_text(settings.chat_template)
    if settings.generation_folder:
        read_text(settings.generation_folder / "generation_config.json")


def _members(name: str) -> list[dict[str, Any]]:
    return list(_await(name, None, until_settled=False)["members"]) if store.load(name) else []


def _running(name: str, *, even_if_stopping: bool = False) -> Deployment:
    if not (deployment := store.load(name)):
        raise StartupError(
            f"there is no deployment {name!r}; there are: {', '.join(store.names()) or 'none'}"
        )
    if deployment.is_stopping and not even_if_stopping:
        raise StartupError(f"{name!r} is going down; if that was interrupted, run `kvrelay ray down` again")
    return deployment


def _apply(name: str, deployment: Deployment) -> None:
    if not deployment.wait_for_nodes:
        check_room(deployment, [(member["node"], member["resources"]) for member in _members(name)])
    store.save(name, deployment)


def _await(name: str, progress: Progress | None, *, until_settled: bool) -> Status:
    """Raises if a member cannot start. It keeps trying all the same, and the others serve on."""
    answered = time.monotonic()
    while time.monotonic() - answered < _ANSWER_SECONDS:
        digest, current = _running(name).digest, None
        controller = actors.start(name, actors.CONTROLLER, Controller, (name,), {HEAD: 0.001})
        with suppress(RayError):
            current = ray.get(controller.status.remote(), timeout=_ANSWER_SECONDS)
        if current and current.pop("digest") == digest:
            answered = time.monotonic()
            if progress:
                progress(current)
            if current["settled"] or not until_settled:
                return dict(current)
            for member in current["members"]:
                if member["problem"] and not member["outdated"]:
                    raise StartupError(
                        f"{member['name']} cannot serve: {member['problem']}. It keeps trying until "
                        "the next `kvrelay ray up` or `down`"
                    )
        time.sleep(_POLL_SECONDS)
    raise UnavailableError(
        f"the controller of {name!r} has not answered for {_ANSWER_SECONDS} s; see Ray's logs"
    )
