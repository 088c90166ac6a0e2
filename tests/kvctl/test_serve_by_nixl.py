import psutil
import pytest

from tests.support.cluster import seeded, undisturbed
from tests.support.models import random_prompt
from tests.support.processes import serving


@pytest.mark.long
async def test_nixl_between_real_workers_gives_the_same_tokens_and_listens_only_on_loopback(tiny):
    request = random_prompt(100), seeded(20)
    [expected] = await undisturbed(tiny, [request])
    flags = "--kv-transport", "nixl", "--placement", "strict"
    with serving(tiny, *flags) as server:
        assert server.client.generate(*request).token_ids == expected
        workers = {worker["role"]: worker for worker in server.client.status()["workers"]}
        assert (workers["decode"]["kv_transport"], workers["decode"]["prompt_tokens_computed"]) == ("nixl", 0)
        sockets = [one for child in server.children for one in child.net_connections()]
        hosts = {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN}
        assert hosts <= {"127.0.0.1", "::ffff:127.0.0.1"}
