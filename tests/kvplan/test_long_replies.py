"""What keeps long replies cheap to simulate."""

from kvengine.cache.limits import Limits
from kvengine.plan import Sampled
from kvengine.sampling.params import Sampling
from kvengine.sequence import Sequence
from kvplan.costs.chips import preset
from kvplan.costs.model import footprint_of
from kvplan.costs.rig import Rig, StepLimits
from kvplan.costs.shapes import model_folder
from kvplan.layout import Layout, Pool
from kvplan.trial import Terms, Trial, _Reply
from kvrelay.settings import Settings
from kvsim.performance.fast_forward import uneventful_steps
from kvsim.workloads.request import Request
from kvworker.roles import scheduler_for
from kvworker.state import WorkerState


def test_a_long_reply_arrives_whole_with_no_work_in_python_for_each_token(monkeypatch):
    added, pushed, report, push = [], [], WorkerState._report_tokens, _Reply.push
    monkeypatch.setattr(WorkerState, "_report_tokens", lambda *one: added.extend(one[2]) or report(*one))
    monkeypatch.setattr(_Reply, "push", lambda *one: pushed.extend(one[1]) or push(*one))
    with model_folder(shape := "llama-3-8b") as folder:
        pool = Pool(Rig(footprint_of(folder, Settings(model=shape)), preset("h100"), 1), 1)
    layout = Layout("strict", pool, pool, StepLimits(256, 2048))
    assert Trial(layout, Terms(0.5, 0.025, 25e9), [Request(0, 0, 16, 30_000)]).run().passed
    assert pushed == [0] * 30_000
    assert len(added) < 100  # One for each report.


def test_a_run_goes_on_beside_a_queue_that_has_no_room_and_until_the_last_free_block():
    scheduler = scheduler_for("prefill", Limits(10, 6, 4, 100))
    for token, length in enumerate((2, 5, 25)):
        scheduler.add(Sequence(str(token), [token] * length, length, Sampling(max_tokens=30, seed=0)))
    plan = scheduler.schedule().plan
    scheduler.apply(Sampled([[9] * len(one.draws) for one in plan]))
    assert (list(scheduler.waiting), scheduler.cache.pool.free) == (["2"], 2)
    assert uneventful_steps(scheduler) == 20
