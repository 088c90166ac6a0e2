import os
import shutil
from pathlib import Path

import pytest

from kvengine.cache.sizing import DISK_BYTES_BESIDE_BLOCK
from kvworker.tiers.disk import DiskBlocks, claim_folder, other_folders

FIRST, SECOND = b"a" * 32, b"b" * 32
VERSION_1 = {
    "blocks": "35363738b30cadc1a033ff55615070bd9d7548723132333461e490966f2c99e9098ad36659b9e96e",
    "index": "6262626262626262626262626262626262626262626262626262626262626262f66397d3f6d1f518"
    "6161616161616161616161616161616161616161616161616161616161616161f76397d3f6d1f518",
}


def opened(root, kv_id="kv", count=4):
    folder, _ = claim_folder(root, kv_id, "numerics")
    return folder, DiskBlocks(folder, 0, 0, 4, count)


def read(disk, slot, hashed):
    disk.read(slot, hashed, memoryview(data := bytearray(4)))
    return data


def planted(root, kv_id="kv"):
    (folder := root / f"kvrelay-kv-v1-{kv_id}-numerics" / "0").mkdir(parents=True)
    for suffix, data in VERSION_1.items():
        (folder / f"group0-rank0.{suffix}").write_bytes(bytes.fromhex(data))
    return folder


def test_version_1_opens_whole(tmp_path):
    planted(tmp_path)
    _, disk = opened(tmp_path)
    assert disk.contents() == [(0, SECOND), (1, FIRST)]
    assert (read(disk, 1, FIRST), read(disk, 0, SECOND)) == (b"1234", b"5678")


def test_a_block_is_of_use_only_under_its_own_hash_and_ids(tmp_path):
    for kv_id, hashed in (("kv", SECOND), ("other", FIRST)):
        planted(tmp_path, kv_id)
        with pytest.raises(OSError, match="damaged"):
            read(opened(tmp_path, kv_id)[1], 1, hashed)


def test_half_written_files_and_a_smaller_space_lose_only_the_blocks_at_their_end(tmp_path):
    folder = planted(tmp_path / "cut")
    os.truncate(folder / "group0-rank0.index", 70)
    os.truncate(folder / "group0-rank0.blocks", 39)
    planted(tmp_path / "smaller")
    for disk in (opened(tmp_path / "cut")[1], opened(tmp_path / "smaller", count=1)[1]):
        assert disk.contents() == [(0, SECOND)]
        assert read(disk, 0, SECOND) == b"5678"
        with pytest.raises(OSError, match="damaged"):
            read(disk, 1, FIRST)


def test_each_worker_has_a_private_folder_that_its_successor_takes_over(tmp_path):
    planted(tmp_path, "other")
    (first, lock), (second, disk) = claim_folder(tmp_path, "kv", "numerics"), opened(tmp_path)
    list(disk.write([0], [FIRST], [memoryview(b"1234")]))
    assert sum(one.stat().st_size for one in second.iterdir()) == 4 + DISK_BYTES_BESIDE_BLOCK
    assert {one.stat().st_mode & 0o077 for one in [first.parent, *first.parent.rglob("*")]} == {0}
    os.close(lock)
    assert claim_folder(tmp_path, "kv", "numerics")[0] == first != second
    assert [one.name for one in other_folders(first)] == ["kvrelay-kv-v1-other-numerics"]


def test_deleted_files_are_noticed_and_emptied(tmp_path):
    planted(tmp_path)
    folder, disk = opened(tmp_path)
    shutil.rmtree(folder)
    with pytest.raises(OSError, match="deleted"):
        list(disk.write([2], [FIRST], [memoryview(b"1234")]))
    assert disk.contents() == []


def test_a_planted_link_is_not_followed(tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    Path(tmp_path / "kvrelay-kv-v1-kv-numerics").symlink_to(elsewhere)
    with pytest.raises(PermissionError, match="is a link"):
        opened(tmp_path)
    assert not list(elsewhere.iterdir())
