import pytest

from kvbench.live.weight_updates import run


@pytest.mark.long
def test_through_twenty_updates_and_a_kill_every_reply_is_a_fresh_servers(tiny, tmp_path):
    figures = run(tiny, tmp_path, updates=20, tokens=64)
    assert figures["unlike a fresh server's"] == 0
    assert figures["weights seen"] >= 3
    assert figures["MiB after the last"] < 1.05 * figures["MiB after the first"]
