"""`kvrelay.LLM`, as scripts use it."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from kvrelay import LLM, InvalidRequestError, KvrelayError, LoRARequest, SamplingParams, StartupError
from tests.support.adapters import load_with_peft, save_adapter
from tests.support.models import (
    BOS,
    byte_ids,
    edit_json,
    load_reference,
    random_prompt,
    reference_greedy,
    save_tiny_model,
)
from tests.support.processes import is_gone, started, wait_until

GREEDY, PROMPT = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True), random_prompt(10)
FOR_VLLM = """
from vllm import LLM, SamplingParams

llm = LLM(model=MODEL, dtype="float", trust_remote_code=True, enforce_eager=True, max_model_len=256, seed=0)
params = llm.get_default_sampling_params()
params.max_tokens, params.logprobs, params.prompt_logprobs, params.stop = 4, 2, 0, None
for output in llm.generate(["Hello, my name is", {"prompt_token_ids": [1, 2]}], params):
    first = output.outputs[0]
    own = [place[token] for token, place in zip(first.token_ids, first.logprobs)]
    assert abs(sum(one.logprob for one in own) - first.cumulative_logprob) < 1e-6
    assert output.prompt_logprobs[0] is None and output.prompt_logprobs[1][output.prompt_token_ids[1]].rank
    print(repr(output.prompt), len(own), first.finish_reason, output.finished)
params, tokenizer = SamplingParams(n=2, top_k=-1, max_tokens=3), llm.get_tokenizer()
[output] = llm.chat([{"role": "user", "content": "Hi"}], sampling_params=params, use_tqdm=False)
print(output.prompt, len(output.outputs), tokenizer.decode(output.prompt_token_ids) == output.prompt)
print("done", flush=True)
input()
"""


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    model = save_tiny_model(tmp_path_factory.mktemp("llm"))
    edit_json(model / "generation_config.json", top_k=1, do_sample=True)
    settings = {"dtype": "float32", "device": "cpu", "prefill_workers": 0, "enable_lora": True, "seed": 1}
    with LLM(model, **settings) as llm:
        llm.folder, children = model, psutil.Process(llm._cluster._process.pid).children()
        yield llm
    assert all(map(is_gone, children))
    with pytest.raises(KvrelayError, match="has been closed"):
        llm.generate("Hi")


def test_results_are_in_order_each_with_its_own_parameters(llm):
    llm._most_completions, count = 7, 60
    prompts = [f"{index}" if index % 2 else {"prompt_token_ids": [index]} for index in range(count)]
    every = [
        SamplingParams(n=1 + index % 3, max_tokens=1 + index % 5, ignore_eos=True) for index in range(count)
    ]
    for index, (result, params) in enumerate(zip(llm.generate(prompts, every), every, strict=True)):
        assert result.prompt_token_ids == ([BOS, *byte_ids(f"{index}")] if index % 2 else [index])
        assert [len(one.token_ids) for one in result.outputs] == [params.max_tokens] * params.n


def test_the_models_defaults_apply_only_without_parameters(llm):
    def distinct(params):
        params.max_tokens = 6
        return len({tuple(one.outputs[0].token_ids) for one in llm.generate([PROMPT] * 4, params)})

    assert (distinct(llm.get_default_sampling_params()), distinct(SamplingParams())) == (1, 4)


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda llm: llm.generate([["a", "b"]]), "a prompt is a text"),
        (lambda llm: llm.generate([{"role": "user", "content": "Hi"}]), "call chat"),
        (lambda llm: llm.generate(None), "a prompt is a text"),
        (lambda llm: llm.generate(["a", "b"], [GREEDY]), "one for each of the 2 prompt"),
        (lambda llm: llm.chat("Hi"), "a conversation is a list"),
        (lambda llm: llm.chat(None), "a conversation is a list"),
        (lambda llm: llm.generate(b"Hi"), "a prompt is a text"),
        (lambda llm: llm.generate([1, "2"]), "a prompt is a text"),
        (lambda llm: llm.generate({"prompt_token_ids": "1 2"}), "a prompt is a text"),
        (lambda llm: llm.generate({"prompt": "a", "cache_salt": "x"}), "'cache_salt' is not supported"),
        (lambda llm: llm.generate("a", []), "one for each of the 1 prompt"),
        (lambda llm: llm.client.generate(["a", "b"]), "call generate_many"),
    ],
)
def test_a_prompt_of_the_wrong_shape_is_told_what_to_pass(llm, call, advice):
    with pytest.raises(InvalidRequestError, match=advice):
        call(llm)


def test_generators_and_arrays_are_read_as_lists(llm):
    forms = [[*np.array(PROMPT)], [*torch.tensor(PROMPT)], torch.tensor([PROMPT]), iter([iter(PROMPT)])]
    for form in (*forms, {"prompt_token_ids": np.array(PROMPT), "multi_modal_data": None}):
        assert [one.prompt_token_ids for one in llm.generate(form, GREEDY)] == [PROMPT]
    assert len(llm.chat(([{"role": "user", "content": text}] for text in "ab"), GREEDY)) == 2


def test_a_reply_ends_at_the_context_limit(llm):
    params = SamplingParams(max_tokens=100, ignore_eos=True, detokenize=False)
    [[output]] = [one.outputs for one in llm.generate([1] * 508, params)]
    assert (len(output.token_ids), output.finish_reason) == (4, "length")
    assert llm.client.generate([1] * 40, GREEDY).usage.cached_tokens
    assert llm.reset_prefix_cache()
    assert not llm.client.generate([1] * 40, GREEDY).usage.cached_tokens


def test_a_refused_prompt_is_named_and_loses_no_earlier_result(llm):
    llm._most_completions = 1
    with pytest.raises(InvalidRequestError, match=r"512.*\(prompt 1\)") as caught:
        llm.generate([PROMPT, [1] * 600, PROMPT], GREEDY)
    assert [one and one.prompt_token_ids for one in caught.value.outputs] == [PROMPT, None, None]


def test_adapters_new_weights_and_sleep(llm, tmp_path):
    adapter, new = save_adapter(llm.folder, tmp_path / "adapter"), save_tiny_model(tmp_path / "new", seed=1)
    [tuned] = llm.generate(PROMPT, GREEDY, lora_request=LoRARequest("tuned", 1, str(adapter)))
    assert tuned.outputs[0].token_ids == reference_greedy(load_with_peft(llm.folder, adapter), PROMPT, 8)
    llm.sleep(level=2)
    assert llm.is_sleeping()
    weights_id = llm.update_weights_from_disk(new)
    llm.wake_up()
    [result] = llm.generate(PROMPT, GREEDY)
    assert result.outputs[0].token_ids == reference_greedy(load_reference(new), PROMPT, 8)
    assert result.system_fingerprint.startswith(weights_id)
    assert not tuned.system_fingerprint.startswith(weights_id)


def test_a_bad_start_raises_its_cause(tmp_path):
    with pytest.raises(StartupError, match="max-modle-len: there is no such setting"):
        LLM(tmp_path, max_modle_len=5)
    with pytest.raises(StartupError, match=r"cannot read .*config\.json"):
        LLM(tmp_path, device="cpu")


@pytest.mark.long
def test_a_script_for_vllm_runs_with_its_import_changed_and_its_cluster_dies_with_it(tiny, tmp_path):
    (script := tmp_path / "script.py").write_text(
        FOR_VLLM.replace("vllm", "kvrelay").replace("MODEL", repr(str(tiny)))
    )
    with started(sys.executable, script, stdin=subprocess.PIPE) as process:
        assert [process.stdout.readline().strip() for _ in range(4)] == [
            "'Hello, my name is' 4 length True",
            "None 4 length True",
            "<s>[user]Hi[assistant] 2 True",
            "done",
        ]
        cluster = psutil.Process(process.pid).children(recursive=True)
        assert len(cluster) >= 3
    wait_until(lambda: all(map(is_gone, cluster)))


@pytest.mark.long
@pytest.mark.timeout(900)
def test_the_docs_examples_run_and_the_loop_raises_its_reward():
    first, loop = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/training.md").read_text(), re.S
    )
    subprocess.run([sys.executable, "-c", first], check=True)
    print(output := subprocess.check_output([sys.executable, "-c", loop], text=True))
    rewards, errors = zip(
        *((float(a), float(b)) for a, b in re.findall(r"reward (\S+), ratio within (\S+)", output)),
        strict=True,
    )
    assert rewards[-1] > rewards[0] + 0.3
    assert max(errors) < 1e-3
