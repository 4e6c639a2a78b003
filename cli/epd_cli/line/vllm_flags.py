"""vLLM's flags that epd does not act on. docs/from-vllm.md lists the same.

`--name=X` takes a value, and `--name=X...` several. A flag that can change an answer, or that
promises a guard or a route that we lack, belongs in REFUSED.
"""

from dataclasses import dataclass

SHORT = {
    "-h": "--help",
    "-q": "--quantization",
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-asc": "--api-server-count",
    "-ac": "--attention-config",
    "-cc": "--compilation-config",
    "-sc": "--speculative-config",
    "-O": "--optimization-level",
    "--kv-cache-memory": "--kv-cache-memory-bytes",
}


@dataclass(frozen=True)
class Row:
    flags: str
    reason: str
    unless: tuple[str, ...] = ()
    """The values with which a refused flag asks for what epd does anyway."""


NEEDLESS = (
    Row("--trust-remote-code --code-revision=X", "epd runs no code from a checkpoint"),
    Row(
        "--enable-auto-tool-choice --tool-call-parser=X",
        "tools are always on, in the format that the chat template shows",
    ),
    Row("--enable-reasoning", "thinking is parsed by the model's family, or by --reasoning-parser"),
    Row(
        "--enable-chunked-prefill --disable-chunked-mm-input --long-prefill-token-threshold=X "
        "--max-num-partial-prefills=X --max-long-partial-prefills=X",
        "prompts always run in chunks of --max-num-batched-tokens, which changes no answer",
    ),
    Row(
        "--scheduling-policy=X --num-scheduler-steps=X --preemption-mode=X --stream-interval=X",
        "requests go by their priority and age, and each token is sent as it comes",
    ),
    Row(
        "--enable-lora --max-loras=X --max-lora-rank=X --max-cpu-loras=X --lora-dtype=X "
        "--fully-sharded-loras",
        "every adapter in --lora-modules is loaded at start-up, whatever its rank",
    ),
    Row(
        "--swap-space=X --kv-offloading-backend=X",
        "--kv-host-cache-bytes keeps evicted KV blocks in host memory",
    ),
    Row(
        "--prefix-caching-hash-algo=X --mamba-cache-mode=X --mamba-block-size=X "
        "--disable-hybrid-kv-cache-manager --use-v2-block-manager",
        "there is one KV cache, whose blocks are named by their content",
    ),
    Row(
        "--mm-processor-cache-gb=X --mm-processor-cache-type=X --disable-mm-preprocessor-cache",
        "--pixel-cache-bytes and --embedding-cache-bytes size the caches for media",
    ),
    Row("--mm-encoder-tp-mode=X", "an encoder runs on one device, and --encoders adds more"),
    Row("--skip-mm-profiling", "the encoder's memory is always counted"),
    Row(
        "--enable-expert-parallel --enable-eplb --eplb-config=X --all2all-backend=X "
        "--distributed-executor-backend=X --disable-custom-all-reduce",
        "--tensor-parallel-size splits every layer, experts too, in the way that keeps the bits",
    ),
    Row(
        "--attention-backend=X --attention-config=X --mm-encoder-attn-backend=X --moe-backend=X "
        "--gdn-prefill-backend=X --disable-cascade-attn --enable-flashinfer-autotune "
        "--model-impl=X",
        "epd has its own models and kernels (--kernels)",
    ),
    Row(
        "--compilation-config=X --optimization-level=X --performance-mode=X "
        "--cudagraph-capture-sizes=X... --cuda-graph-sizes=X... --max-cudagraph-capture-size=X "
        "--max-seq-len-to-capture=X",
        "epd chooses its own graphs, and --enforce-eager turns them off",
    ),
    Row(
        "--num-speculative-tokens=X --ngram-prompt-lookup-max=X --ngram-prompt-lookup-min=X "
        "--speculative-disable-by-batch-size=X --speculative-max-model-len=X "
        "--speculative-draft-tensor-parallel-size=X",
        "epd measures how much speculation pays, and --no-speculation turns it off",
    ),
    Row("--guided-decoding-backend=X", "structured output always uses llguidance"),
    Row(
        "--safetensors-load-strategy=X --model-loader-extra-config=X --use-tqdm-on-load "
        "--max-parallel-loading-workers=X",
        "weights are read in one way",
    ),
    Row(
        "--disable-log-requests --enable-log-requests --max-log-len=X --disable-log-stats "
        "--uvicorn-log-level=X --disable-uvicorn-access-log --disable-access-log-for-endpoints=X",
        "a request logs one line without its text, and --log-level warning drops those lines",
    ),
    Row(
        "--enable-prompt-tokens-details --enable-request-id-headers --enable-offline-docs",
        "that is always on",
    ),
    Row("--disable-frontend-multiprocessing", "the gateway always has its own process"),
)

REFUSED = (
    Row(
        "--pipeline-parallel-size=X --decode-context-parallel-size=X "
        "--prefill-context-parallel-size=X",
        "split the model with --tensor-parallel-size",
        ("1",),
    ),
    Row(
        "--nnodes=X --node-rank=X --master-addr=X --master-port=X --headless "
        "--data-parallel-size-local=X --data-parallel-rank=X --data-parallel-start-rank=X "
        "--data-parallel-address=X --data-parallel-rpc-port=X",
        "run `epd worker` on each machine and an `epd gateway`, all with one --redis",
    ),
    Row(
        "--kv-transfer-config=X --ec-transfer-config=X --kv-events-config=X --mm-encoder-only",
        "workers hand over KV and embeddings by themselves. Lay them out with --topology or "
        "--workers-auto, and keep KV in shared storage with --kv-cache-dir",
    ),
    Row(
        "--cpu-offload-gb=X",
        "weights stay on the device. Use --quantization or --tensor-parallel-size",
        ("0",),
    ),
    Row("--num-gpu-blocks-override=X", "size the pool with --kv-cache-memory-bytes"),
    Row(
        "--kv-cache-dtype=X --calculate-kv-scales",
        "the cache has the type of --dtype",
        ("auto",),
    ),
    Row(
        "--mamba-cache-dtype=X --mamba-ssm-cache-dtype=X",
        "a recurrent state is always float32",
        ("auto", "float32"),
    ),
    Row(
        "--hf-overrides=X --hf-config-path=X --rope-scaling=X --rope-theta=X "
        "--disable-sliding-window",
        "serve a copy of the model's folder with the change in its config.json",
        ("{}",),
    ),
    Row(
        "--tokenizer=X --tokenizer-revision=X --skip-tokenizer-init",
        "the tokenizer is the model's. Serve a copy of its folder with the other's files",
    ),
    Row(
        "--tokenizer-mode=X --config-format=X",
        "epd reads checkpoints in Hugging Face's format",
        ("auto", "hf"),
    ),
    Row(
        "--load-format=X",
        "epd reads the model's own .safetensors or .bin files",
        ("auto", "hf", "safetensors", "fastsafetensors", "runai_streamer"),
    ),
    Row("--hf-token=X", "set the variable HF_TOKEN, which `ps` does not show"),
    Row(
        "--task=X --runner=X --convert=X --pooler-config=X",
        "epd serves only models that generate text",
        ("auto", "generate", "none"),
    ),
    Row(
        "--chat-template-content-format=X",
        "a message's parts keep their order. To join them otherwise, give a --chat-template",
        ("auto", "openai"),
    ),
    Row("--trust-request-chat-template", "give the server a --chat-template"),
    Row(
        "--tool-parser-plugin=X --reasoning-parser-plugin=X --logits-processors=X... "
        "--middleware=X --tool-server=X",
        "epd loads no plugins. Requests have logit_bias and structured_outputs",
    ),
    Row("--exclude-tools-when-tool-choice-none", "leave the tools out of such a request"),
    Row(
        "--structured-outputs-config=X --guided-decoding-disable-any-whitespace",
        "use --reasoning-parser, and a request's structured_outputs",
    ),
    Row(
        "--max-logprobs=X",
        "a request may ask for up to 20",
        tuple(map(str, range(21))),
    ),
    Row(
        "--logprobs-mode=X",
        "logprobs are those of the model's own distribution",
        ("raw_logprobs",),
    ),
    Row("--response-role=X", "a reply's role is assistant", ("assistant",)),
    Row("--return-tokens-as-token-ids", "send return_tokens_as_token_ids in the request"),
    Row("--enable-force-include-usage", "send stream_options.include_usage in the request"),
    Row("--video-pruning-rate=X", "lower fps or max_pixels in --mm-processor-kwargs", ("0",)),
    Row("--enable-prompt-embeds --enable-mm-embeds", "send text, token ids or media"),
    Row("--enable-sleep-mode", "stop the workers to free their memory. The gateway may stay"),
    Row("--otlp-traces-endpoint=X", "set the variable OTEL_EXPORTER_OTLP_ENDPOINT"),
    Row("--enable-log-outputs", "no prompt or reply is ever logged. Keep them in the client"),
    Row("--log-config-file=X", "use --log-format and --log-level"),
    Row("--uds=X", "listen on --host and --port"),
    Row("--disable-fastapi-docs", "--api-key guards /docs"),
    Row(
        "--allow-credentials --allowed-methods=X --allowed-headers=X",
        "pages from --allowed-origins may use any method and header, and no cookies",
        ('["*"]',),
    ),
    Row(
        "--ssl-ca-certs=X --ssl-cert-reqs=X --ssl-ciphers=X --enable-ssl-refresh",
        "TLS takes only --ssl-certfile and --ssl-keyfile. Leave the rest to a proxy",
        ("0",),
    ),
)
