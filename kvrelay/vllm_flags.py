"""The flags of `vllm serve` that are not settings here, and the values that vLLM spells in its own way."""

from typing import Literal, NamedTuple

# How many values follow a flag. One that takes none also has a `--no-` form.
Arity = Literal["none", "one", "several"]


class Flag(NamedTuple):
    arity: Arity
    refusal: str = ""  # Why it cannot be accepted. With no reason, it is accepted.
    harmless: tuple[str, ...] = ()  # Values that ask only for what happens here anyway.


def _each(names: str, arity: Arity, refusal: str = "", harmless: str = "") -> dict[str, Flag]:
    return {name.replace("-", "_"): Flag(arity, refusal, tuple(harmless.split())) for name in names.split()}


# vllm_settings.py turns these into settings.
TRANSLATED = {
    **_each("data-parallel-size num-gpu-blocks-override shutdown-timeout rope-scaling rope-theta", "one"),
    **_each("kv-offloading-size", "one"),
    **_each("speculative-config spec-method spec-model spec-tokens structured-outputs-config", "one"),
    **_each("disable-log-requests enable-log-requests disable-frontend-multiprocessing", "none"),
}

WITHOUT_EFFECT = {
    # Always so here.
    **_each(
        """enable-auto-tool-choice enable-reasoning enable-chunked-prefill async-scheduling
        enable-prompt-tokens-details enable-request-id-headers enable-server-load-tracking
        enable-tokenizer-info-endpoint enable-ssl-refresh""",
        "none",
    ),
    # No code of a model's is ever run, and its files come from the hub's cache.
    **_each("trust-remote-code use-tqdm-on-load allow-deprecated-quantization", "none"),
    **_each(
        """code-revision download-dir model-impl model-loader-extra-config safetensors-load-strategy
        safetensors-prefetch-num-threads safetensors-prefetch-block-size max-parallel-loading-workers
        pt-load-map-location""",
        "one",
    ),
    **_each("ignore-patterns", "several"),
    # A plugin only adds a parser's name, and a name that has no parser here is refused.
    **_each("tool-parser-plugin reasoning-parser-plugin", "one"),
    # vLLM's kernels and compiler.
    **_each(
        """enforce-eager disable-cascade-attn enable-flashinfer-autotune disable-custom-all-reduce
        calculate-kv-scales enable-cumem-allocator""",
        "none",
    ),
    **_each(
        """compilation-config optimization-level performance-mode max-cudagraph-capture-size
        max-seq-len-to-capture attention-backend attention-config kernel-config moe-backend linear-backend
        gdn-prefill-backend kda-prefill-backend kda-decode-backend guided-decoding-backend additional-config
        seed""",
        "one",
    ),
    **_each("cudagraph-capture-sizes cuda-graph-sizes", "several"),
    # Adapters are stored and divided as the model's weights are.
    **_each("fully-sharded-loras specialize-active-lora", "none"),
    **_each("lora-dtype lora-extra-vocab-size", "one"),
    # Its scheduler and memory.
    **_each("disable-hybrid-kv-cache-manager scheduler-reserve-full-isl", "none"),
    **_each(
        """scheduling-policy long-prefill-token-threshold max-num-partial-prefills max-long-partial-prefills
        max-num-scheduled-tokens num-scheduler-steps stream-interval kv-cache-memory-bytes
        prefix-caching-hash-algo kv-offloading-backend cpu-offload-gb offload-backend""",
        "one",
    ),
    # Other ways to divide the same work among the same GPUs.
    **_each("enable-expert-parallel enable-ep-weight-filter enable-eplb enable-dbo numa-bind", "none"),
    **_each(
        """distributed-executor-backend distributed-timeout-seconds all2all-backend eplb-config
        expert-placement-strategy dbo-decode-token-threshold dbo-prefill-token-threshold
        decode-context-parallel-size dcp-comm-backend cp-kv-cache-interleave-size data-parallel-backend
        data-parallel-address data-parallel-rpc-port master-addr master-port
        renderer-num-workers""",
        "one",
    ),
    # For images, audio and state-space layers, which no supported model has.
    **_each("language-model-only disable-chunked-mm-input skip-mm-profiling interleave-mm-strings", "none"),
    **_each("disable-mm-preprocessor-cache enable-mamba-cache-stochastic-rounding", "none"),
    **_each(
        """limit-mm-per-prompt media-io-kwargs mm-processor-kwargs mm-processor-cache-gb
        mm-processor-cache-type mm-shm-cache-max-object-size-mb mm-encoder-tp-mode mm-encoder-attn-backend
        mm-encoder-attn-dtype video-pruning-rate allowed-local-media-path mamba-backend mamba-block-size
        mamba-cache-mode mamba-cache-dtype mamba-ssm-cache-dtype mamba-cache-philox-rounds""",
        "one",
    ),
    **_each("allowed-media-domains", "several"),
    # Its HTTP server, logs and metrics.
    **_each(
        """disable-log-stats disable-uvicorn-access-log disable-fastapi-docs enable-offline-docs
        enable-log-outputs enable-log-deltas log-error-stack kv-cache-metrics cudagraph-metrics
        enable-mfu-metrics allow-credentials""",
        "none",
    ),
    **_each(
        """uvicorn-log-level disable-access-log-for-endpoints max-log-len log-config-file logging-config
        profiler-config show-hidden-metrics-for-version allowed-methods allowed-headers max-logprobs
        h11-max-incomplete-event-size h11-max-header-count""",
        "one",
    ),
    **_each("collect-detailed-traces", "several"),
}

_MACHINES = "for several machines, run `kvrelay router`, and `kvrelay worker` on each"
_NO_CODE = "no code of your own is loaded"
_ONLY_TEXT = "only text generation is supported"
_OWN_FILES = "the config and tokenizer always come from the model's own files"
_OWN_TEMPLATE = "prompts are made only by the model's tokenizer.json and a Jinja chat template"
_PER_REQUEST = "it cannot be set for the whole server"

REFUSED = {
    **_each("nnodes", "one", f"a worker cannot span machines; {_MACHINES}", "1"),
    **_each("node-rank", "one", f"a worker cannot span machines; {_MACHINES}", "0"),
    **_each("data-parallel-rank data-parallel-start-rank data-parallel-size-local", "one", _MACHINES),
    **_each("headless data-parallel-hybrid-lb data-parallel-external-lb", "none", _MACHINES),
    **_each(
        "pipeline-parallel-size prefill-context-parallel-size",
        "one",
        "a model is divided among GPUs only by --tensor-parallel-size",
        "1",
    ),
    **_each("device-ids", "one", "choose GPUs with CUDA_VISIBLE_DEVICES"),
    **_each(
        "kv-transfer-config kv-events-config ec-transfer-config",
        "one",
        "there are no connectors; to disaggregate, set --prefill-workers and --decode-workers",
    ),
    **_each(
        "io-processor-plugin middleware worker-cls worker-extension-cls scheduler-cls model-class-overrides",
        "one",
        _NO_CODE,
    ),
    **_each("logits-processors", "several", _NO_CODE),
    **_each("tool-server", "one", "the server runs no tools; its clients do"),
    **_each("lora-target-modules", "several", "an adapter is always applied whole"),
    **_each("runner task", "one", _ONLY_TEXT, "auto generate"),
    **_each("convert", "one", _ONLY_TEXT, "auto none"),
    **_each("pooler-config", "one", _ONLY_TEXT),
    **_each("enable-prompt-embeds enable-mm-embeds mm-encoder-only", "none", "prompts are text or token ids"),
    **_each("tokenizer tokenizer-revision hf-config-path", "one", _OWN_FILES),
    **_each("skip-tokenizer-init tokens-only", "none", "the router always loads the model's tokenizer"),
    # `mistral` picks Mistral's own copies of the files. A model that has no others is refused as it loads.
    **_each("config-format", "one", _OWN_FILES, "auto hf mistral"),
    **_each("tokenizer-mode", "one", _OWN_TEMPLATE, "auto hf slow mistral"),
    **_each(
        "chat-template-content-format", "one", "templates get a message's content as text", "auto string"
    ),
    **_each("trust-request-chat-template", "none", "a request cannot bring a template; use --chat-template"),
    **_each("response-role", "one", "a reply's role is always assistant", "assistant"),
    **_each("reasoning-config", "one", "the marks around thinking come from --reasoning-parser"),
    **_each(
        "return-tokens-as-token-ids enable-force-include-usage exclude-tools-when-tool-choice-none",
        "none",
        _PER_REQUEST,
    ),
    **_each("disable-sliding-window", "none", "the model's window is always applied; see --max-model-len"),
    **_each("quantization-config", "one", "weights are rounded only as --quantization says"),
    **_each("kv-cache-dtype-skip-layers", "several", "--kv-cache-dtype applies to every layer"),
    **_each("hf-token", "one", "set the variable HF_TOKEN"),
    # To ignore these would leave the server more open than was meant, or somewhere else.
    **_each("ssl-ca-certs", "one", "clients' certificates are not checked; use --api-key"),
    **_each("ssl-cert-reqs", "one", "clients' certificates are not checked; use --api-key", "0"),
    **_each("ssl-ciphers", "one", "the cipher suites cannot be chosen"),
    **_each("uds", "one", "the APIs listen only on --host and --port"),
    **_each("root-path", "one", "the routes have no prefix; have the proxy strip it"),
}

FLAGS = TRANSLATED | WITHOUT_EFFECT | REFUSED

OTHER_NAMES = {
    "-tp": "tensor_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-dp": "data_parallel_size",
    "-dpa": "data_parallel_address",
    "-dpb": "data_parallel_backend",
    "-dpe": "data_parallel_external_lb",
    "-dph": "data_parallel_hybrid_lb",
    "-dpl": "data_parallel_size_local",
    "-dpn": "data_parallel_rank",
    "-dpp": "data_parallel_rpc_port",
    "-dpr": "data_parallel_start_rank",
    "-dcp": "decode_context_parallel_size",
    "-pcp": "prefill_context_parallel_size",
    "-ep": "enable_expert_parallel",
    "-n": "nnodes",
    "-r": "node_rank",
    "-q": "quantization",
    "-ac": "attention_config",
    "-cc": "compilation_config",
    "-sc": "speculative_config",
    "-asc": "api_server_count",
    "-O": "optimization_level",
    "--device-memory-utilization": "gpu_memory_utilization",
    # vLLM takes any unambiguous start of a name. These are the usual ones.
    "--tensor-parallel": "tensor_parallel_size",
    "--pipeline-parallel": "pipeline_parallel_size",
}

# By setting, vLLM's word and ours.
SYNONYMS: dict[str, dict[str, str | None]] = {
    "dtype": {"half": "float16", "float": "float32"},
    "kv_cache_dtype": {"fp8_e4m3": "fp8"},
    "max_model_len": {"auto": None, "-1": None},
    "quantization": {"None": "none"},
    "log_level": {"INFO": "info", "WARNING": "warning", "ERROR": "error"},
    "load_format": {"safetensors": "auto", "hf": "auto"},
}
# These choose a loader or a kernel for what the checkpoint already is, so the setting keeps its default.
VALUES_WITHOUT_EFFECT = {
    "load_format": ("fastsafetensors", "runai_streamer", "instanttensor", "mistral"),
    "quantization": (
        *("awq", "awq_marlin", "auto_awq", "gptq", "gptq_marlin", "auto_gptq"),
        *("marlin", "moe_wna16", "compressed-tensors", "fbgemm_fp8"),
        *("modelopt", "modelopt_fp4", "mxfp4"),
    ),
}
