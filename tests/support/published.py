"""Facts about published checkpoints. Config values are in the published spelling."""

from dataclasses import dataclass, field, replace

PHOTO_SIZE = 1024, 768


@dataclass(frozen=True)
class Published:
    config: dict
    parameters: int  # in its files, or in those of the model that was quantised
    processors: dict = field(default_factory=dict)  # by the file's name
    photo_tokens: int = 0  # what its own processor makes of a picture of PHOTO_SIZE
    draft_parameters: int = 0  # under `mtp.`, which transformers does not build
    quantised: str = "(?!)"  # a pattern for the layers that are
    stored_values: int | None = None  # if it is quantised: with scales, and counting packed words


def _every(period, layers, usual):
    return ([usual] * (period - 1) + ["full_attention"]) * (layers // period)


def _changed(config, **parts):
    return config | {name: config.get(name, {}) | part for name, part in parts.items()}


_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}

# Qwen/Qwen2.5-VL-7B-Instruct, whose config is flat.
QWEN2_5_VL = Published(
    {"model_type": "qwen2_5_vl", "vocab_size": 152064, "tie_word_embeddings": False}
    | {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
    | {"num_attention_heads": 28, "num_key_value_heads": 4, "hidden_act": "silu"}
    | {"rms_norm_eps": 1e-6, "max_position_embeddings": 128000, "rope_theta": 1e6}
    | {"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}
    | {"sliding_window": 32768, "use_sliding_window": False}
    | {
        "vision_config": {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420}
        | {"num_heads": 16, "out_hidden_size": 3584, "hidden_act": "silu", "in_chans": 3}
        | {"patch_size": 14, "temporal_patch_size": 2, "spatial_merge_size": 2}
        | {"window_size": 112, "fullatt_block_indexes": [7, 15, 23, 31], "tokens_per_second": 2}
    },
    8_292_166_656,
    {
        "preprocessor_config.json": {"min_pixels": 3136, "max_pixels": 12845056, "patch_size": 14}
        | {"temporal_patch_size": 2, "merge_size": 2}
        | {"image_mean": [0.48145466, 0.4578275, 0.40821073]}
        | {"image_std": [0.26862954, 0.26130258, 0.27577711]}
    },
    photo_tokens=999,
)

_QWEN_PATCHES = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2, **_HALVES}
_QWEN_PROCESSORS = {
    "preprocessor_config.json": _QWEN_PATCHES
    | {"size": {"longest_edge": 16777216, "shortest_edge": 65536}},
    "video_preprocessor_config.json": _QWEN_PATCHES
    | {"size": {"longest_edge": 25165824, "shortest_edge": 4096}},
}
_QWEN_TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
_QWEN_TOWER |= {"patch_size": 16, "temporal_patch_size": 2, "spatial_merge_size": 2}
_QWEN_TOWER |= {"num_position_embeddings": 2304, "hidden_act": "gelu_pytorch_tanh"}
_QWEN_TOWER |= {"deepstack_visual_indexes": [], "out_hidden_size": 2048}

_QWEN3 = {"vocab_size": 151936, "head_dim": 128, "hidden_act": "silu", "rms_norm_eps": 1e-6}
_QWEN3_TEXT = {"rope_scaling": None, "sliding_window": None, "use_sliding_window": False}
_QWEN3_TEXT |= {"tie_word_embeddings": False}
_A3B = _QWEN3 | {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 48}
_A3B |= {"num_attention_heads": 32, "num_key_value_heads": 4, "max_position_embeddings": 262144}
_A3B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_A3B |= {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}

# Qwen/Qwen3-30B-A3B-Thinking-2507, whose experts are stored singly.
QWEN3_MOE = Published(
    _A3B | _QWEN3_TEXT | {"model_type": "qwen3_moe", "rope_theta": 10000000}, 30_532_122_624
)

# Qwen/Qwen3-VL-30B-A3B-Instruct, whose experts are fused and transposed.
_M_ROPE = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]}
QWEN3_VL_MOE = Published(
    {
        "model_type": "qwen3_vl_moe",
        "tie_word_embeddings": False,
        "text_config": _A3B
        | {"model_type": "qwen3_vl_moe_text", "rope_scaling": _M_ROPE, "rope_theta": 5000000},
        "vision_config": _QWEN_TOWER
        | {"model_type": "qwen3_vl_moe", "deepstack_visual_indexes": [8, 16, 24]},
    },
    31_070_754_032,
    _QWEN_PROCESSORS,
    photo_tokens=768,
)

_PARTIAL_ROPE = {"rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25}
_HYBRID = {"model_type": "qwen3_5_text", "head_dim": 256, "attn_output_gate": True}
_HYBRID |= {"linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
_HYBRID |= {"linear_conv_kernel_dim": 4, "hidden_act": "silu", "rms_norm_eps": 1e-6}
_HYBRID |= {"max_position_embeddings": 262144, "mlp_only_layers": [], "mtp_num_hidden_layers": 1}
_QWEN3_5 = _HYBRID | {"vocab_size": 248320, "num_attention_heads": 16, "linear_num_value_heads": 32}
_QWEN3_5["rope_parameters"] = _M_ROPE | _PARTIAL_ROPE | {"mrope_section": [11, 11, 10]}

# Qwen/Qwen3.5-4B
QWEN3_5 = Published(
    {
        "model_type": "qwen3_5",
        "tie_word_embeddings": True,
        "text_config": _QWEN3_5
        | {"hidden_size": 2560, "intermediate_size": 9216, "num_key_value_heads": 4}
        | {"num_hidden_layers": 32, "layer_types": _every(4, 32, "linear_attention")}
        | {"tie_word_embeddings": True},
        "vision_config": _QWEN_TOWER
        | {"model_type": "qwen3_5", "depth": 24, "hidden_size": 1024, "intermediate_size": 4096}
        | {"out_hidden_size": 2560},
    },
    4_659_865_088,
    _QWEN_PROCESSORS,
    photo_tokens=768,
    draft_parameters=120_599_552,
)

# Qwen/Qwen3.5-35B-A3B, whose experts are fused.
QWEN3_5_MOE = Published(
    {
        "model_type": "qwen3_5_moe",
        "tie_word_embeddings": False,
        "text_config": _QWEN3_5
        | {"model_type": "qwen3_5_moe_text", "hidden_size": 2048, "num_key_value_heads": 2}
        | {"num_hidden_layers": 40, "layer_types": _every(4, 40, "linear_attention")}
        | {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
        | {"shared_expert_intermediate_size": 512},
        "vision_config": _QWEN_TOWER | {"model_type": "qwen3_5_moe"},
    },
    35_951_822_704,
    _QWEN_PROCESSORS,
    photo_tokens=768,
    draft_parameters=844_640_768,
)

_GEMMA_PATCHES = {"patch_size": 16, "pooling_kernel_size": 3, "resample": 3}
_GEMMA_PATCHES |= {"image_mean": [0.0] * 3, "image_std": [1.0] * 3, "rescale_factor": 1 / 255}
_GEMMA_PROCESSORS = {
    "processor_config.json": {
        "image_processor": _GEMMA_PATCHES | {"do_normalize": False, "max_soft_tokens": 280},
        "video_processor": _GEMMA_PATCHES
        | {"do_normalize": True, "max_soft_tokens": 70, "num_frames": 32},
    }
}
_GEMMA = {
    "model_type": "gemma4",
    "tie_word_embeddings": True,
    "audio_config": None,
    "text_config": {"model_type": "gemma4_text", "head_dim": 256, "global_head_dim": 512}
    | {"vocab_size": 262144, "vocab_size_per_layer_input": 262144, "pad_token_id": 0}
    | {"hidden_activation": "gelu_pytorch_tanh", "final_logit_softcapping": 30.0}
    | {
        "rope_parameters": {
            "full_attention": _PARTIAL_ROPE | {"rope_type": "proportional", "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        }
    },
    "vision_config": {"model_type": "gemma4_vision", "patch_size": 16, "pooling_kernel_size": 3}
    | {"position_embedding_size": 10240, "hidden_activation": "gelu_pytorch_tanh"}
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0}},
}

# google/gemma-4-E2B-it. Layers that share another's keys and values still store projections.
GEMMA4 = Published(
    _changed(
        _GEMMA | {"audio_config": {"model_type": "gemma4_audio"}},
        text_config={"hidden_size": 1536, "intermediate_size": 6144, "use_double_wide_mlp": True}
        | {"num_hidden_layers": 35, "layer_types": _every(5, 35, "sliding_attention")}
        | {"num_attention_heads": 8, "num_key_value_heads": 1, "num_global_key_value_heads": None}
        | {"num_kv_shared_layers": 20, "hidden_size_per_layer_input": 256, "sliding_window": 512}
        | {"max_position_embeddings": 131072, "expert_intermediate_size": None},
        vision_config={"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16}
        | {"num_attention_heads": 12, "num_key_value_heads": 12, "head_dim": 64}
        | {"global_head_dim": 64, "standardize": False, "use_clipped_linears": True},
        audio_config={"hidden_size": 1024, "num_hidden_layers": 12, "num_attention_heads": 8}
        | {"subsampling_conv_channels": [128, 32], "output_proj_dims": 1536},
    ),
    5_123_178_979,
    _GEMMA_PROCESSORS,
    photo_tokens=266,
)

# google/gemma-4-26B-A4B-it
GEMMA4_MOE = Published(
    _changed(
        _GEMMA,
        text_config={"hidden_size": 2816, "intermediate_size": 2112, "use_double_wide_mlp": False}
        | {"num_hidden_layers": 30, "layer_types": _every(6, 30, "sliding_attention")}
        | {"num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2}
        | {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0, "sliding_window": 1024}
        | {"max_position_embeddings": 262144, "use_bidirectional_attention": "vision"}
        | {"attention_k_eq_v": True, "enable_moe_block": True}
        | {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
        vision_config={"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27}
        | {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 72}
        | {"global_head_dim": 72, "standardize": True, "use_clipped_linears": False},
    ),
    25_805_936_206,
    _GEMMA_PROCESSORS,
    photo_tokens=266,
)

_SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27}
_SIGLIP |= {"num_attention_heads": 16, "image_size": 980, "patch_size": 14}
_SLICES = {"max_slice_nums": 9, "scale_resolution": 448, "patch_size": 14}
_SLICES |= {"slice_mode": True, "use_image_id": True}

# openbmb/MiniCPM-V-4.6
MINICPMV4_6 = Published(
    {
        "model_type": "minicpmv4_6",
        "tie_word_embeddings": True,
        "insert_layer_id": 6,
        "image_size": 1120,
        "drop_vision_last_layer": False,
        "text_config": _HYBRID
        | {"vocab_size": 248094, "hidden_size": 1024, "intermediate_size": 3584}
        | {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
        | {"num_hidden_layers": 24, "layer_types": _every(4, 24, "linear_attention")}
        | {"rope_parameters": _PARTIAL_ROPE, "tie_word_embeddings": True},
        "vision_config": _SIGLIP | {"model_type": "minicpmv4_6_vision"},
    },
    1_300_428_016,
    {"preprocessor_config.json": _SLICES | _HALVES},
    photo_tokens=315,
)

# openbmb/MiniCPM-V-2_6
MINICPMV = Published(
    {"model_type": "minicpmv", "version": 2.6, "architectures": ["MiniCPMV"]}
    | {"auto_map": {"AutoConfig": "configuration_minicpm.MiniCPMVConfig"}}
    | {"vocab_size": 151666, "hidden_size": 3584, "intermediate_size": 18944}
    | {"num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4}
    | {"max_position_embeddings": 32768, "rope_theta": 1e6, "tie_word_embeddings": False}
    | {"sliding_window": 131072, "use_sliding_window": False}
    | {"query_num": 64, "image_size": 448, "drop_vision_last_layer": False}
    | {"vision_config": _SIGLIP | {"model_type": "siglip"}},
    8_099_175_152,
    {"preprocessor_config.json": _SLICES | {"norm_mean": [0.5] * 3, "norm_std": [0.5] * 3}},
    photo_tokens=320,
)

_OPT = {"model_type": "opt", "vocab_size": 50272, "max_position_embeddings": 2048}
_OPT |= {"activation_function": "relu", "bos_token_id": 2, "eos_token_id": 2, "pad_token_id": 1}

# facebook/opt-125m and facebook/opt-350m, which have no tokenizer.json.
OPT_125M = Published(
    _OPT
    | {"hidden_size": 768, "ffn_dim": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
    | {"word_embed_proj_dim": 768, "do_layer_norm_before": True},
    125_239_296,
)
OPT_350M = Published(
    _OPT
    | {"hidden_size": 1024, "ffn_dim": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
    | {"word_embed_proj_dim": 512, "do_layer_norm_before": False},
    331_196_416,
)

# Qwen/Qwen3-30B-A3B-Thinking-2507-FP8
_BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
FP8 = replace(
    QWEN3_MOE,
    config=_changed(
        QWEN3_MOE.config, quantization_config=_BLOCKS | {"weight_block_size": [128, 128]}
    ),
    quantised=r"_proj$",
    stored_values=30_533_947_392,
)

# Qwen/Qwen3-32B-AWQ
_GEMM = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": 128}
AWQ = Published(
    _QWEN3
    | _QWEN3_TEXT
    | {"model_type": "qwen3", "hidden_size": 5120, "intermediate_size": 25600}
    | {"num_hidden_layers": 64, "num_attention_heads": 64, "num_key_value_heads": 8}
    | {"max_position_embeddings": 40960, "rope_theta": 1000000}
    | {"quantization_config": _GEMM | {"zero_point": True, "modules_to_not_convert": None}},
    32_762_123_264,
    quantised=r"_proj$",
    stored_values=5_731_472_384,
)

# RedHatAI/Qwen3.5-9B-quantized.w4a16, which leaves the tower and the recurrent layers out.
_INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128, "symmetric": True}
_INT4 |= {"actorder": "static", "block_structure": None, "dynamic": False}
_SCHEME = {"format": "pack-quantized", "targets": ["Linear"], "input_activations": None}
W4A16 = replace(
    QWEN3_5,
    config=_changed(
        QWEN3_5.config | {"tie_word_embeddings": False},
        text_config={"hidden_size": 4096, "intermediate_size": 12288, "tie_word_embeddings": False},
        vision_config=_QWEN_TOWER | {"out_hidden_size": 4096},
        quantization_config={"quant_method": "compressed-tensors", "format": "pack-quantized"}
        | {"config_groups": {"group_0": _SCHEME | {"weights": _INT4}}}
        | {"kv_cache_scheme": None, "sparsity_config": {}, "transform_config": {}},
    ),
    parameters=9_653_104_368,
    draft_parameters=243_290_624,
    quantised=r"language_model.*\.(self_attn|mlp)\.\w+_proj$",
)

MODELS = {
    "Qwen2.5-VL-7B": QWEN2_5_VL,
    "Qwen3.5-4B": QWEN3_5,
    "Qwen3.5-35B-A3B": QWEN3_5_MOE,
    "Qwen3-30B-A3B": QWEN3_MOE,
    "Qwen3-VL-30B-A3B": QWEN3_VL_MOE,
    "gemma-4-E2B": GEMMA4,
    "gemma-4-26B-A4B": GEMMA4_MOE,
    "MiniCPM-V-4.6": MINICPMV4_6,
    "MiniCPM-V-2.6": MINICPMV,
    "opt-125m": OPT_125M,
    "opt-350m": OPT_350M,
    "Qwen3-30B-A3B-FP8": FP8,
    "Qwen3-32B-AWQ": AWQ,
    "Qwen3.5-9B-W4A16": W4A16,
}
