"""Lets go of the workers that are to get new weights or to sleep, once no job needs them. No I/O.

A job that has begun keeps every worker with its weights, so that it can still fail over.
"""

from collections.abc import Mapping

from kvrelay.errors import AbortedError
from kvrelay.facts import Goal
from kvrelay.v1 import worker_pb2 as pb
from router.dispatch.dispatcher import Dispatcher
from router.dispatch.workers import WorkerView


class _AbortedByAdminError(AbortedError):
    """It has a code of its own, since the request is not at fault and may be sent again."""

    @property
    def code(self) -> str:
        return "aborted_by_admin"


class OutdatedWorkers:
    def __init__(self, dispatcher: Dispatcher, facts: Mapping[str, pb.Fact]) -> None:
        self._dispatcher, self._facts = dispatcher, facts
        self.not_let_go: dict[WorkerView, Goal] = {}

    def review(self, worker: WorkerView) -> bool:
        """Call it when a worker comes, and when the facts change. Returns whether it is outdated."""
        goal = Goal.of(worker.info, self._facts)
        self.not_let_go.pop(worker, None)
        if not goal.is_met_by(worker.info):
            self.not_let_go[worker] = goal
        return goal.is_asleep or worker in self.not_let_go

    def let_go(self) -> None:
        dispatcher, is_needed = self._dispatcher, dict[str, bool]()
        for worker, goal in list(self.not_let_go.items()):
            if (weights_id := worker.info.weights_id) not in is_needed:
                jobs = (job for job in dispatcher.jobs.values() if job.needs_weights(weights_id))
                if goal.aborts:
                    cause = "the cluster was put to sleep" if goal.is_asleep else "the weights were replaced"
                    dispatcher.fail_all(
                        _AbortedByAdminError(f"{cause}, and requests in flight were aborted"), jobs
                    )
                is_needed[weights_id] = any(jobs)
            if worker.info.is_asleep or not is_needed[weights_id]:
                dispatcher.outbox(worker).let_go_version = self.not_let_go.pop(worker).version
