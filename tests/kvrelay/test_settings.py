import socket

import pytest

from docs.write_settings import PAGE, page
from kvrelay.config import load_settings
from kvrelay.errors import StartupError


def test_flags_win_over_variables_which_win_over_the_file(tmp_path, monkeypatch):
    (config := tmp_path / "config.yaml").write_text("model: m\nport: 1\ngrpc-port: 1\nblock_size: 1\n")
    monkeypatch.setenv("KVRELAY_PORT", "2")
    monkeypatch.setenv("KVRELAY_GRPC_PORT", "2")
    settings = load_settings({"port": "3"}, config)
    assert (settings.model, settings.port, settings.grpc_port, settings.block_size) == ("m", 3, 2, 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_a_windows_editor_reads_as_a_clean_one(tmp_path, encoding):
    (config := tmp_path / "config.yaml").write_bytes(
        "model: modèle\r\nrevision:\r\nport: 9\r\n".encode(encoding)
    )
    assert load_settings({}, config) == load_settings({"model": "modèle", "port": 9})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no model was given"),
        ("- a list", "must hold `name: value` lines"),
        ("model: [", "cannot read"),
        ("model: m\nprot: 1", "prot: there is no such setting"),
        ("model: m\nplacement: best", "placement = 'best': .*'strict' or 'colocated'"),
        ("model: m\nblock-size: 0", "block-size = 0: .*greater than or equal to 1"),
        ("model: m\nprefill-workers: 0\ndecode-workers: 0", "at least one worker"),
        ("model: m\nkv-disk-path: kv\nenable-prefix-caching: false", "keeps a prefix cache"),
    ],
)
def test_a_bad_setting_is_named_in_one_line(tmp_path, text, message):
    (config := tmp_path / "config.yaml").write_text(text)
    with pytest.raises(StartupError, match=message) as refusal:
        load_settings({}, config)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(("has_ipv6", "host"), [(True, "::"), (False, "0.0.0.0")])
def test_every_address_means_ipv4_alone_on_a_machine_without_ipv6(monkeypatch, has_ipv6, host):
    monkeypatch.setattr(socket, "has_dualstack_ipv6", lambda: has_ipv6)
    assert load_settings({"model": "m", "host": "::"}).host == host


def test_only_the_throughput_pool_takes_its_own_limits():
    settings = load_settings(
        {"model": "m", "max_num_seqs": 8, "max_num_batched_tokens": 64, "throughput_max_num_seqs": 32}
    )
    limits = [
        (one.max_num_seqs, one.max_num_batched_tokens)
        for one in map(settings.for_pool, ("decode", "throughput"))
    ]
    assert limits == [(8, 64), (32, 64)]


def test_the_reference_page_is_up_to_date():
    assert PAGE.read_text() == page(), "run `make schema`"


def test_a_blank_path_is_not_the_current_folder_and_an_unknown_users_home_is_a_plain_name():
    assert load_settings({"model": "m", "kv_disk_path": ""}).kv_disk_path is None
    assert str(load_settings({"model": "m", "generation_config": "~no-user"}).generation_folder) == "~no-user"
