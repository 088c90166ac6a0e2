import pytest

from kvrelay.v1 import worker_pb2 as pb
from router.dispatch.jobs import Job, Origin
from router.dispatch.workers import WorkerView


@pytest.mark.parametrize(
    ("source", "origin", "prefix"),
    [("b", None, ""), ("b", "b", ""), ("a", "a", "a/"), ("b", "another-tenant salt", "mixed/")],
)
def test_only_workers_ids_come_before_the_tenant(source, origin, prefix):
    job = Job("job", pb.SequenceSpec(cache_salt="tenant salt"), None, origin=origin and Origin("w", origin))
    workers = (WorkerView("", pb.WorkerInfo(numerics_id=one), pb.WorkerLoad()) for one in (source, "b"))
    assert job.salt_for_transfer(*workers) == f"{prefix}tenant salt"
