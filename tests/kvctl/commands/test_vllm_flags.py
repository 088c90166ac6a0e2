"""A `vllm serve` command line means the same here, or is refused with the reason."""

import json
import logging
import shlex
from types import SimpleNamespace

import pytest
import typer
from typer.testing import CliRunner

from kvctl.cli import command_line
from kvctl.commands import ray
from kvctl.commands.spellings import with_vllm_flags
from kvctl.processes import members, supervisor
from kvrelay import vllm_flags
from kvrelay.config import gather_settings, load_settings, read_config
from kvrelay.errors import StartupError
from kvrelay.settings import Settings

COMMAND = typer.main.get_command(APP := command_line("serve"))
YARN = {"rope_type": "yarn", "factor": 4}


def gathered(line):
    context = COMMAND.commands["serve"].make_context("serve", shlex.split(line))
    flags = with_vllm_flags(
        context, {name: None if one == () else one for name, one in context.params.items()}
    )
    return gather_settings(flags, read_config(flags.pop("config")))


def given(line):
    return gathered(line).settings.model_dump(exclude_unset=True)


@pytest.fixture
def own_logs(monkeypatch):
    """The commands replace the root logger's handlers, and set levels."""
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.Logger, "setLevel", lambda *_: None)
    monkeypatch.setattr(logging, "captureWarnings", lambda _: None)


@pytest.mark.parametrize(
    ("line", "meaning"),
    [
        ("-tp 2 m", {"tensor_parallel_size": 2}),
        (
            """--enable-lora --lora-modules a=x b=y,z m --lora-modules '{"name": "c", "path": "o/r"}'""",
            {"enable_lora": True, "lora_modules": ["a=x", "b=y,z", "c=o/r"]},
        ),
        ("--model m --tensor_parallel_size=2", {"tensor_parallel_size": 2}),
        ("-tp=2 --model=m -q fp8", {"tensor_parallel_size": 2, "quantization": "fp8"}),
        ("m -dp 1", {"prefill_workers": 0, "decode_workers": 1}),
        ("m --data-parallel-size 5", {"prefill_workers": 2, "decode_workers": 3}),
        (
            "m --max-model-len 32k --max-num-batched-tokens 8K",
            {"max_model_len": 32_000, "max_num_batched_tokens": 8192},
        ),
        ("m --max-model-len 32.3k", {"max_model_len": 32_300}),
        ("m --max-model-len -1", {"max_model_len": None}),
        ("m --dtype half --kv-cache-dtype fp8_e4m3", {"dtype": "float16", "kv_cache_dtype": "fp8"}),
        ("m --num-gpu-blocks-override 9", {"num_kv_blocks": 9}),
        ("m --kv-offloading-size 9 -tp 2", {"swap_space": 4.5, "tensor_parallel_size": 2}),
        ("m --no-enable-prefix-caching", {"enable_prefix_caching": False}),
        ("--enable_prefix_caching m", {"enable_prefix_caching": True}),
        ("m --disable-log-requests", {"log_level": "warning"}),
        ("m --api-key a b --api-key c", {"api_key": ["a", "b", "c"]}),
        ("--api-key a b --port 1 m", {"api_key": ["a", "b"], "port": 1}),
        ("m --served-model-name a b c", {"served_model_name": "a", "model_aliases": ["b", "c"]}),
        ("--served-model-name a b --model m", {"served_model_name": "a", "model_aliases": ["b"]}),
        (
            """m --allowed-origins '["https://a", "https://b"]'""",
            {"allowed_origins": ["https://a", "https://b"]},
        ),
        ("m --allowed-origins https://a", {"allowed_origins": ["https://a"]}),
        ("""m --speculative-config '{"method": "ngram"}'""", {"speculative": "ngram"}),
        ("m --speculative_config.model org/small", {"speculative": "org/small"}),
        ("m --spec-method draft_model --spec-model org/small", {"speculative": "org/small"}),
        ("m --structured-outputs-config.reasoning_parser qwen3", {"reasoning_parser": "qwen3"}),
        (
            """m --hf-overrides.a.b=1.5 --hf-overrides '{"a": {"c": "x"}}' --hf_overrides.d_e+ y,z""",
            {"hf_overrides": {"a": {"b": 1.5, "c": "x"}, "d_e": ["y", "z"]}},
        ),
        (
            f"m --rope-scaling '{json.dumps(YARN)}' --rope-theta 5 --hf-overrides.a 1",
            {"hf_overrides": {"a": 1, "rope_scaling": YARN, "rope_theta": 5}},
        ),
        (
            "m --default-chat-template-kwargs.enable_thinking False",
            {"default_chat_template_kwargs": {"enable_thinking": False}},
        ),
        # The word after a key or a name is the model, if nothing else is.
        ("--api-key k m", {"api_key": ["k"]}),
        ("--api-key k m --api-key 'j team'", {"api_key": ["k", "j team"]}),
        ("--served-model-name m m", {"served_model_name": "m"}),
        ("--api-key=k m", {"api_key": ["k"]}),
        ("--api-key -k -- m", {"api_key": ["-k"]}),
        ("--served-model-name a m --served-model-name b", {"served_model_name": "b"}),
    ],
)
def test_what_a_line_means(line, meaning):
    assert given(line) == {"model": "m"} | meaning
    assert gathered(line).without_effect == []


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("--trust-remote-code m -ep", ["--trust-remote-code", "--enable-expert-parallel"]),
        ("m --no-async-scheduling --no-headless", ["--no-async-scheduling", "--no-headless"]),
        ("m -O3 -cc.mode=3 -cc.a.b True", ["--optimization-level", "--compilation-config"]),
        ("m --cudagraph-capture-sizes 1 2 --seed -1", ["--cudagraph-capture-sizes", "--seed"]),
        ("m -pp 1 --tokenizer m", ["--pipeline-parallel-size", "--tokenizer"]),
        ("m -q awq --load-format runai_streamer", ["--quantization awq", "--load-format runai_streamer"]),
        *((f"m -q {name}", [f"--quantization {name}"]) for name in ("modelopt", "modelopt_fp4", "mxfp4")),
        ("m -sc.method suffix", ["--speculative-config (there is no 'suffix' speculation)"]),
        ("m -sc.model org/big-EAGLE3", ["--speculative-config (there is no 'eagle' speculation)"]),
    ],
)
def test_a_flag_with_no_effect_is_named(line, named):
    assert gathered(line).settings.model_dump() == load_settings({"model": "m"}).model_dump()
    assert sorted(gathered(line).without_effect) == sorted(named)


def test_the_unused_keys_of_a_speculative_config_are_named():
    found = gathered("m -sc.method ngram -sc.prompt_lookup_max 4")
    assert found.settings.speculative == "ngram"
    assert found.without_effect == ["--speculative-config.prompt_lookup_max"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m -pp 2", "--pipeline-parallel-size 2 is not supported: .*--tensor-parallel-size"),
        ("m --lora-modules a=b", "need --enable-lora"),
        ("m --enable-lora --lora-modules some/path", "each must be NAME=PATH"),
        ("m --enable-lora --lora-modules a=b a=c", "two adapters are named a"),
        ("m --enable-lora --lora-modules m=b", "m is the model's own name"),
        ("m --logits_processors a.B c.D", "--logits-processors is not supported: no code"),
        ("m --tokenizer other", "--tokenizer is not supported"),
        ("m --ssl-cert-reqs 2", "--ssl-cert-reqs 2 is not supported"),
        ("m --hf-token SECRET", "--hf-token is not supported: set the variable HF_TOKEN"),
        ("m -q bitsandbytes", "--quantization bitsandbytes is not supported: .*AWQ"),
        ("m --kv-cache-dtype fp8_e5m2", "kv-cache-dtype = 'fp8_e5m2'"),
        (
            "m --structured-outputs-config.disable_any_whitespace true",
            "disable_any_whitespace is not supported",
        ),
        ("m --hf-overrides.eos_token_id 3", "cannot change eos_token_id"),
        ("m --hf-overrides [", "hf-overrides = "),
        ("m -sc {", "--speculative-config must be a JSON object"),
        ("m -sc.num_speculative_tokens 3", "needs a method or a model"),
        ("m -sc.method draft_model", "needs a model"),
        ("m -sc.method ngram --speculative none", "either --speculative-config or --speculative"),
        ("m -dp 2 --decode-workers 1", "either --data-parallel-size or --decode-workers"),
        ("m -dp 0", "data-parallel-size = '0'"),
        ("m --allowed-origins [a", "not a JSON list"),
        ("m --seed", "--seed needs a value"),
        ("m --served-model-name --api-key=SECRET", "--served-model-name needs a value"),
        ("m --seed --api-key=SECRET", "--seed needs a value"),
        ("m --enforce-eager=1", "--enforce-eager takes no value"),
        ("--api-key a SECRET SECRET", "name the model first"),
        ("m --api-key=a SECRET", "2 arguments belong to no flag"),
    ],
)
def test_a_refusal_gives_its_reason_and_no_secret(line, message):
    with pytest.raises(StartupError, match=message) as refusal:
        gathered(line)
    assert "SECRET" not in str(refusal.value)


@pytest.mark.parametrize("flag", ["--api-kye SECRET", "--api-kye=SECRET", "--port.a 1", "--no-seed", "-zz"])
def test_an_unknown_flag_is_an_error(flag):
    result = CliRunner().invoke(APP, ["serve", "m", *flag.split()])
    assert result.exit_code == 2
    assert "No such option" in result.output
    assert "SECRET" not in result.output


def test_a_second_key_is_not_taken_for_the_model_that_is_named_elsewhere(tmp_path, monkeypatch):
    (config := tmp_path / "kvrelay.yaml").write_text("model: m\n")
    with pytest.raises(StartupError, match="name the model first"):
        gathered(f"--config {config} --api-key a b")
    monkeypatch.setenv("KVRELAY_MODEL", "m")
    with pytest.raises(StartupError, match="name the model first"):
        gathered("--api-key a b")


def test_a_config_file_of_vllms_gives_way_to_variables_and_flags(tmp_path, monkeypatch):
    (config := tmp_path / "vllm.yaml").write_text(
        "model: m\nserved-model-name: [a, b]\nno-enable-prefix-caching: true\nasync-scheduling: true\n"
        "data-parallel-size: 4\nmax-model-len: 8k\ndtype: half\nspeculative-config: {method: ngram}\n"
    )
    monkeypatch.setenv("KVRELAY_DTYPE", "float")
    line = f"--config {config} --decode-workers 1 --max-model-len auto --async-scheduling"
    assert gathered(line).without_effect == ["--async-scheduling"]
    assert given(line) == {
        "model": "m",
        "served_model_name": "a",
        "model_aliases": ["b"],
        "enable_prefix_caching": False,
        "prefill_workers": 2,
        "decode_workers": 1,
        "max_model_len": None,
        "dtype": "float32",
        "speculative": "ngram",
    }


@pytest.mark.parametrize(
    ("command", "module", "function", "unused"),
    [
        ("serve", supervisor, "serve", "--trust-remote-code, --seed"),
        ("router", members, "run_router", "--trust-remote-code, --seed, --data-parallel-size"),
        ("worker", members, "run_worker", "--trust-remote-code, --seed, --data-parallel-size"),
    ],
)
def test_each_command_logs_one_line(own_logs, monkeypatch, command, module, function, unused):
    monkeypatch.setattr(module, function, (started := []).append)
    line = f"{command} --model m -tp 2 --trust-remote-code --seed 1 -dp 2 --log-format json"
    result = CliRunner().invoke(APP, line.split(), catch_exceptions=False)
    assert [(one.model, one.tensor_parallel_size) for one in started] == [("m", 2)]
    assert json.loads(result.output)["message"] == f"these flags of vLLM's have no effect here: {unused}"


def test_ray_up_takes_them_beside_its_own(monkeypatch, caplog):
    def up(config, *, name, address, wait, progress, **flags):
        started.append((name, wait, load_settings(flags, config).decode_workers))
        return {"members": [], "pools": {}}

    started = []
    monkeypatch.setattr(ray, "_api", lambda: SimpleNamespace(up=up))
    line = "ray up --name a --no-wait m -dp 4 --enforce-eager"
    CliRunner().invoke(APP, line.split(), catch_exceptions=False)
    assert started == [("a", False, 2)]
    assert caplog.messages == ["these flags of vLLM's have no effect here: --enforce-eager"]


def test_each_flag_is_defined_once():
    tables = vllm_flags.TRANSLATED, vllm_flags.WITHOUT_EFFECT, vllm_flags.REFUSED, Settings.model_fields
    names = [name for table in tables for name in table]
    assert len(names) == len(set(names))
    assert set(vllm_flags.OTHER_NAMES.values()) <= set(names)
