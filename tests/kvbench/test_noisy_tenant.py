import re
import sys

import pytest

from tests.support.processes import output_of


@pytest.mark.long
async def test_a_short_run_serves_the_quiet_tenant_and_leaves_no_descriptor():
    output = await output_of(sys.executable, "-m", "kvbench.noisy_tenant", "--seconds", 1)
    assert re.search(r"descriptors left after +0 ", output)
    statuses = re.findall(r"(\w+) in \d+ ms +ten times the size: (\w+) in", output)
    assert statuses == [
        (status, status) for status in ("431", "431", "200", "200", "200", "OK", "400", "400")
    ]
