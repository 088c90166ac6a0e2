import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from kvengine.backends.cpu.backend import CpuBackend
from kvengine.backends.oracle.backend import TorchBackend
from kvengine.plan import Draw, draws_for
from kvengine.sampling.params import Sampling


@pytest.mark.parametrize("backend", [CpuBackend, TorchBackend])
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [
        (1, 0, 1, 0),
        (0.5, 5, 1, 0),
        (2, 0, 0.6, 0),
        (1, 0, 1, 0.2),
        (1.5, 9, 0.8, 0.1),
        (1, 999, 1e-9, 0),
        (1, 0, 1, 1),
    ],
)
def test_the_distribution_is_that_of_transformers(backend, temperature, top_k, top_p, min_p):
    logits = 2 * torch.randn(1, 37, generator=torch.Generator().manual_seed(0))
    scores = logits / temperature
    for warper in (TopKLogitsWarper(top_k or 37), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
        scores = warper(None, scores)
    expected = scores.softmax(-1)[0].numpy()

    count, ops = 2000, backend()
    draws = [Draw(temperature, top_k, top_p, min_p, index / count) for index in range(count)]
    shares = np.bincount(ops.sample(logits.repeat(count, 1), draws)[0], minlength=37) / count
    np.testing.assert_allclose(shares, expected, atol=1.5 / count)
    assert not shares[expected == 0].any()


def test_draws_are_uniform_and_depend_on_seed_choice_and_position():
    draws = [
        draws_for(Sampling(max_tokens=1, seed=seed), choice)(position).uniform
        for seed in range(-10, 10)
        for choice in range(3)
        for position in range(100)
    ]
    assert len(set(draws)) == len(draws)
    assert np.histogram(draws, 10, (0, 1))[0].tolist() == pytest.approx([600] * 10, abs=90)


def test_draws_are_those_of_the_last_release():
    cases = [(0, 0, 0), (-7, 2, 4096), (2**63 - 1, 0, 1)]
    uniforms = [
        draws_for(Sampling(max_tokens=1, seed=seed), choice)(at).uniform for seed, choice, at in cases
    ]
    assert uniforms == [0.156742553465558, 0.8774875521069717, 0.3192332194174513]


@pytest.mark.parametrize("params", [{"temperature": 1e-45}, {"temperature": 1e300, "top_k": 1}])
def test_extreme_values_are_greedy(params):
    draw = draws_for(Sampling(max_tokens=1, seed=0, **params), 0)(0)
    assert CpuBackend().sample(torch.tensor([[0, 2, 2.001, 1]]), [draw])[0] == [2]
