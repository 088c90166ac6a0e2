"""What admins do to the whole cluster's weights: replace them, and take them off the devices for a while.

Once its fact is published, a change completes without this router. See kvworker/weights/updater.py.
"""

import asyncio
from contextlib import suppress
from typing import Any

from kvrelay.errors import AbortedError, ForbiddenError, InvalidRequestError, StartupError, UnavailableError
from kvrelay.facts import SLEEP, weights_key
from kvrelay.settings import Settings
from kvrelay.v1 import worker_pb2 as pb
from router.connections import WorkerConnections
from router.dispatch.fleet import Fleet
from router.limits.validation import check_path

_RELINKING_SECONDS, _LOOK_SECONDS = 5, 0.002
_NOT_FOLLOWED = "the change stands, but a worker could not follow it"


class WeightControl:
    def __init__(self, settings: Settings, connections: WorkerConnections, workers: Fleet) -> None:
        self._root, self._may_sleep = settings.weight_update_root, settings.enable_sleep_mode
        self._connections, self._workers, self._facts = connections, workers, connections.gossip.facts

    @property
    def is_sleeping(self) -> bool:
        return SLEEP in self._facts and self._facts[SLEEP].is_asleep

    async def update(self, path: str, *, aborts: bool) -> str:
        """Returns the new weights id."""
        if not self._root:
            raise ForbiddenError("weights can be replaced only if the router has --weight-update-root")
        check_path("model_path", path)
        self._check_workers()
        staged = {weights_key(one.info): one.checkpoint for one in await self._stage(path)}
        answers = await self._change(
            [pb.Fact(key=key, checkpoint=one, aborts=aborts) for key, one in staged.items()]
        )
        _check_followed(answers)
        if not (infos := [one.info for one in answers if weights_key(one.info) in staged]):
            raise UnavailableError("every worker was lost; each takes the new weights when it is back")
        if any(one.kv_traits["weights"] != staged[weights_key(one)].digest for one in infos):
            raise AbortedError("a later update has taken this one's place")
        return infos[0].weights_id

    async def set_asleep(self, is_asleep: bool, *, aborts: bool = False) -> None:
        if not self._may_sleep:
            raise ForbiddenError("the workers can sleep and wake only if the router has --enable-sleep-mode")
        self._check_workers()
        answers = await self._change([pb.Fact(key=SLEEP, is_asleep=is_asleep, aborts=aborts)])
        if not is_asleep and (faults := [one.fault for one in answers if one.fault and one.info.is_asleep]):
            await self._change([pb.Fact(key=SLEEP, is_asleep=True)])
            raise AbortedError(f"the cluster sleeps on, because of {faults[0]}")
        _check_followed(answers)
        if any(one.info.is_asleep != is_asleep for one in answers):
            raise AbortedError(f"a later call to {'wake up' if is_asleep else 'sleep'} has undone this one")

    def _check_workers(self) -> None:
        if old := [one.id for one in self._workers if not one.info.first_checkpoint]:
            raise AbortedError(f"{old[0]} is of an older release, which cannot change its weights or sleep")

    async def _stage(self, path: str) -> list[pb.StageWeightsResponse]:
        try:
            answers = await self._ask_all(
                "StageWeights", pb.StageWeightsRequest(path=path, root=str(self._root))
            )
            if len({one.checkpoint.digest for one in answers}) > 1:
                raise StartupError(f"the workers find different weights at {path}")
        except StartupError as error:
            await self._ask_all("StageWeights", pb.StageWeightsRequest())
            raise InvalidRequestError(f"model_path: {error}") from None
        if not answers:
            raise UnavailableError("no worker is ready")
        return answers

    async def _change(self, facts: list[pb.Fact]) -> list[pb.SettleResponse]:
        linked = set(self._workers.by_id)
        await asyncio.gather(*map(self._connections.publish, facts))
        try:
            answers = await self._ask_all("Settle", pb.SettleRequest(facts=facts))
        except StartupError as error:
            raise AbortedError(f"{_NOT_FOLLOWED}: {error}") from None
        with suppress(TimeoutError):  # So that the status and the probes are right when this returns.
            async with asyncio.timeout(_RELINKING_SECONDS):
                while not all(self._is_linked_to(one.info) for one in answers if one.info.id in linked):  # noqa: ASYNC110
                    await asyncio.sleep(_LOOK_SECONDS)
        return answers

    def _is_linked_to(self, info: pb.WorkerInfo) -> bool:
        return info.id in self._workers.by_id and self._workers.by_id[info.id].info == info

    async def _ask_all(self, method: str, request: object) -> list[Any]:
        """It waits for all, even after a refusal. A worker that is lost catches up when it is back."""
        asking = (self._connections.ask(one, method, request) for one in self._connections.every_address)
        answers = await asyncio.gather(*asking, return_exceptions=True)
        for answer in answers:
            if isinstance(answer, BaseException):
                raise answer
        return [one for one in answers if one is not None]


def _check_followed(answers: list[pb.SettleResponse]) -> None:
    if faults := [one.fault for one in answers if one.fault]:
        raise AbortedError(f"{_NOT_FOLLOWED}: {faults[0]}")
