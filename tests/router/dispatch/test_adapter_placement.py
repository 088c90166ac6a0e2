import math
import random

import pytest

from kvbench.placing import _job, _worker
from router.dispatch.dispatcher import Dispatcher, Patience


@pytest.mark.parametrize("placement", ["adaptive", "colocated"])
@pytest.mark.parametrize("count", [4, 400])
@pytest.mark.parametrize("state", ["running", "loaded", "the only one with a free slot"])
def test_the_worker_that_is_readiest_for_the_adapter_gets_it(placement, count, state):
    dispatcher, views = Dispatcher(placement, Patience(math.inf, math.inf), 0), []
    for index in range(count):
        view = _worker(random.Random(0), 2 * index, False)
        view.info.max_loras, view.info.max_lora_rank = 2, 16
        own = (
            ["7"]
            if index == count - 1
            else ["1", "2"]
            if "free" in state
            else ["7"] * (state == "running" and count < 10)
        )
        view.load.adapters_loaded.extend(own)
        view.load.adapters_running.extend(
            own if "free" in state or (state == "running" and index == count - 1) else []
        )
        views.append(view := type(view)(view.address, view.info, view.load))
        dispatcher.add_worker(view)
    dispatcher.submit([job := _job(0, [1] * 20, 7)])
    assert job.owner.worker is views[-1]
