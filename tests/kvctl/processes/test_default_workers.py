import pytest
import torch

from kvctl.processes.default_workers import api_server_count, visible_gpus, with_default_workers
from kvrelay.config import load_settings
from kvrelay.settings import Settings


@pytest.mark.parametrize(
    ("gpus", "flags", "workers"),
    [
        (1, {}, (0, 1)),
        (1, {"placement": "colocated", "decode_speculative": "ngram"}, (0, 1)),
        (2, {"tensor_parallel_size": "2"}, (0, 1)),
        (0, {}, (1, 1)),
        (2, {}, (1, 1)),
        (1, {"device": "cpu"}, (1, 1)),
        (1, {"placement": "strict"}, (1, 1)),
        (1, {"decode_workers": "1"}, (1, 1)),
        (1, {"decode_workers": "0"}, (1, 0)),
        (1, {"prefill_speculative": "none"}, (1, 1)),
    ],
)
def test_two_workers_share_a_gpu_only_if_asked_to(gpus, flags, workers):
    settings = with_default_workers(
        load_settings({"model": "any", "prefill_workers": None} | flags), lambda: gpus
    )
    assert (settings.prefill_workers, settings.decode_workers) == workers


def test_a_count_in_the_environment_is_given_too(monkeypatch):
    monkeypatch.setenv("KVRELAY_PREFILL_WORKERS", "1")
    assert with_default_workers(load_settings({"model": "any"}), lambda: 1).prefill_workers == 1


def test_gpus_are_counted_as_torch_counts_them(monkeypatch):
    monkeypatch.setattr("ctypes.CDLL", lambda name: None)
    assert visible_gpus() == torch.cuda.device_count()


@pytest.mark.parametrize(
    ("flags", "cores", "gpus", "count"),
    [
        ({}, 64, 8, 1),
        ({"prefill_workers": 3, "decode_workers": 5}, 64, 8, 2),
        ({"prefill_workers": 3, "decode_workers": 5}, 6, 8, 1),
        ({"prefill_workers": 3, "decode_workers": 5}, 64, 0, 1),
        ({"api_server_count": 3}, 2, 0, 3),
    ],
)
def test_api_processes_fit_the_gpu_workers(flags, cores, gpus, count):
    assert api_server_count(Settings(model="m", **flags), cores, lambda: gpus) == count
