"""Hugging Face's config.json, read and written. An option that we do not know is refused."""

from dataclasses import asdict
from typing import Any

import numpy as np

from exactgrad.backends.arrays import nearest_float
from exactgrad.errors import ArgumentError
from exactgrad.io.documents import Fields, shown
from exactgrad.models.gpt2 import GELUS, GPT2Config
from exactgrad.models.llama import LinearScaling, Llama3Scaling, LlamaConfig

_SSM_TYPE = "exactgrad_ssm"  # a type of its own, so that nothing takes it for a Llama
_ARCHITECTURES = {
    "llama": ("LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel"),
    "mistral": ("MistralForCausalLM", "MistralModel"),
    "qwen2": ("Qwen2ForCausalLM", "Qwen2Model"),
    "gpt2": ("GPT2LMHeadModel", "GPT2Model"),
    _SSM_TYPE: (),
}
# What transformers assumes where the file is silent.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"bos_token_id": 1, "eos_token_id": 2},
    "mistral": {
        "bos_token_id": 1,
        "eos_token_id": 2,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
    "qwen2": {"num_key_value_heads": 32, "max_position_embeddings": 32768},
    "gpt2": {"bos_token_id": 50256, "eos_token_id": 50256},
    _SSM_TYPE: {},
}
_LLAMA_EPS = nearest_float("1e-6")
_ROPE_THETA = 10000.0
_SCALINGS = {LinearScaling: "linear", Llama3Scaling: "llama3"}
_LLAMA_SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
_GPT2_ALIASES = {
    "n_positions": "max_position_embeddings",
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
}
# None of these changes the function that a model in evaluation mode computes.
_WITHOUT_EFFECT = {
    "provenance": "transformers_version transformers.js_config name_or_path is_llama_config "
    "unsloth_version unsloth_fixed torch_dtype dtype tokenizer_class prefix model_name "
    "tokenizer_name",
    "other programs' names for the context": "max_sequence_length max_seq_len max_seq_length "
    "seq_length model_max_length",
    "training": "initializer_range attention_dropout attn_pdrop embd_pdrop resid_pdrop "
    "gradient_checkpointing pretraining_tp hidden_dropout hidden_dropout_prob classifier_dropout "
    "attention_probs_dropout_prob",
    "running": "use_cache return_dict output_attentions output_hidden_states output_past "
    "torchscript use_bfloat16 tf_legacy_loss chunk_size_feed_forward attn_implementation "
    "reorder_and_upcast_attn is_decoder tie_encoder_decoder n_ctx cache_implementation "
    "use_flash_attn use_flash_attention use_flash_attention_2",
    "other heads": "id2label label2id num_labels problem_type finetuning_task summary_type "
    "summary_activation summary_first_dropout summary_proj_to_labels summary_use_proj "
    "predict_special_tokens",
    "generation": "task_specific_params pad_token_id sep_token_id max_length min_length do_sample "
    "early_stopping num_beams num_beam_groups diversity_penalty temperature top_k top_p typical_p "
    "repetition_penalty length_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size "
    "num_return_sequences output_scores return_dict_in_generate remove_invalid_values min_p "
    "max_new_tokens bad_words_ids suppress_tokens begin_suppress_tokens forced_bos_token_id "
    "forced_eos_token_id exponential_decay_length_penalty decoder_start_token_id unk_token_id "
    "mask_token_id",
}
_IGNORED = frozenset(" ".join(_WITHOUT_EFFECT.values()).split())


class UnimplementedError(ArgumentError):
    """The config may be sound, but it asks for what our own models lack."""


class _Options(Fields):
    def refusal(self, key: str, value: Any) -> ArgumentError:
        return UnimplementedError(str(super().refusal(key, value)))


def config_from_json(fields: dict[str, Any]) -> LlamaConfig | GPT2Config:
    kind = Fields(fields).take("model_type", str)
    if kind not in _ARCHITECTURES:
        raise UnimplementedError(
            f"model_type {shown(kind)} is not implemented, only llama, mistral, qwen2 and gpt2"
        )
    # A leading underscore marks transformers' own bookkeeping, such as _name_or_path.
    kept = {k: v for k, v in fields.items() if k not in _IGNORED and not k.startswith("_")}
    options = _Options({**_DEFAULTS[kind], **kept, "model_type": None})
    options.allow("architectures", [], *([name] for name in _ARCHITECTURES[kind]))
    for name in ("add_cross_attention", "is_encoder_decoder"):
        options.allow(name, False)
    options.allow("is_causal", True)
    options.allow("pruned_heads", {})
    config = _gpt2_config(options) if kind == "gpt2" else _llama_config(options, kind)
    options.refuse_the_rest()
    return config


def _llama_config(options: Fields, kind: str) -> LlamaConfig:
    mixer = "ssm" if kind == _SSM_TYPE else "attention"
    options.allow("mixer", mixer)
    options.allow("hidden_act", "silu", "swish")
    options.allow("partial_rotary_factor", 1)
    for name in ("rope_interleaved", "use_mrope", "use_sliding_window"):
        options.allow(name, False)
    if kind in ("mistral", "qwen2"):
        options.allow("attention_bias", False)
        options.allow("mlp_bias", False)
    if kind == "qwen2":  # with use_sliding_window off, these two are off as well
        options.take("sliding_window", int, None)
        options.take("max_window_layers", int, None)
    for layer_type in options.take("layer_types", list, []):
        if layer_type != "full_attention":
            raise options.refusal("layer_types", layer_type)
    sizes: dict[str, Any] = {name: options.take(name, int) for name in _LLAMA_SIZES.split()}
    return LlamaConfig(
        **sizes,
        num_key_value_heads=options.take("num_key_value_heads", int, None),
        max_position_embeddings=options.take("max_position_embeddings", int, 2048),
        rms_norm_eps=options.take("rms_norm_eps", float, _LLAMA_EPS),
        tie_word_embeddings=options.take("tie_word_embeddings", bool, False),
        mixer=mixer,
        head_dim=options.take("head_dim", int, None),
        attention_bias=options.take("attention_bias", bool, False),
        mlp_bias=options.take("mlp_bias", bool, False),
        model_type="llama" if kind == _SSM_TYPE else kind,
        **_rope_settings(options),
        **_special_tokens(options),
    )


def _rope_settings(options: Fields) -> dict[str, Any]:
    """transformers 4 writes `rope_theta` and `rope_scaling`; 5 joins them in `rope_parameters`.

    Each version reads only one of the two objects, so each must say the whole by itself.
    """
    outer, readings = options.take("rope_theta", float, None), set()
    default = _ROPE_THETA if outer is None else outer
    for name in ("rope_scaling", "rope_parameters"):
        if fields := options.take(name, dict, None):
            rope = _Options(fields, name)
            readings.add((rope.take("rope_theta", float, default), _scaling(rope)))
    (base, scaling), *others = readings or {(default, None)}
    if others or outer not in (None, base):
        raise ArgumentError("rope_theta, rope_scaling and rope_parameters contradict each other")
    return {"rope_theta": base, "rope_scaling": scaling}


def _scaling(rope: Fields) -> LinearScaling | Llama3Scaling | None:
    kind = rope.unread.get("rope_type") or rope.unread.get("type")
    for name in ("rope_type", "type"):
        rope.allow(name, kind if kind in _SCALINGS.values() else "default")
    scaling: LinearScaling | Llama3Scaling | None = None
    if kind == "linear":
        scaling = LinearScaling(rope.take("factor", float))
    elif kind == "llama3":
        scaling = Llama3Scaling(
            rope.take("factor", float),
            rope.take("low_freq_factor", float),
            rope.take("high_freq_factor", float),
            rope.take("original_max_position_embeddings", int),
        )
    rope.allow("partial_rotary_factor", 1)
    rope.refuse_the_rest()
    return scaling


def _gpt2_config(options: Fields) -> GPT2Config:
    options.allow("scale_attn_weights", True)
    options.allow("scale_attn_by_inverse_layer_idx", False)
    options.allow("n_special", 0)
    if (activation := options.take("activation_function", str, "gelu_new")) not in GELUS:
        raise options.refusal("activation_function", activation)
    sizes = {}
    for name, alias in _GPT2_ALIASES.items():
        given = {options.take(spelling, int, None) for spelling in (name, alias)} - {None}
        if len(given) > 1:
            raise ArgumentError(f"{name} and {alias} contradict each other")
        sizes[name] = next(iter(given), getattr(GPT2Config, name))
    return GPT2Config(
        vocab_size=options.take("vocab_size", int, GPT2Config.vocab_size),
        **sizes,
        n_inner=options.take("n_inner", int, None),
        activation_function=activation,
        layer_norm_epsilon=options.take("layer_norm_epsilon", float, GPT2Config.layer_norm_epsilon),
        tie_word_embeddings=options.take("tie_word_embeddings", bool, True),
        **_special_tokens(options),
    )


def _special_tokens(options: Fields) -> dict[str, Any]:
    return {
        "bos_token_id": options.take("bos_token_id", int, None),
        "eos_token_ids": end_tokens_in(options.unread.pop("eos_token_id", None)),
    }


def end_tokens_in(given: Any) -> tuple[int, ...]:
    """The value of `eos_token_id`: an id, a list of them, or null."""
    ends = given if isinstance(given, list) else [] if given is None else [given]
    return tuple(Fields({"eos_token_id": x}).take("eos_token_id", int) for x in ends)


def config_to_json(config: LlamaConfig | GPT2Config) -> dict[str, Any]:
    fields = _plain(asdict(config))
    ends = fields.pop("eos_token_ids")
    fields.update(torch_dtype="float32", eos_token_id=ends[0] if len(ends) == 1 else ends or None)
    if isinstance(config, GPT2Config):
        kind = "gpt2"
        fields.update(layer_norm_epsilon=float(config.layer_norm_epsilon))
    else:
        kind = config.model_type if config.mixer == "attention" else _SSM_TYPE
        fields = _llama_fields(config, fields)
    architectures = {"architectures": [_ARCHITECTURES[kind][0]]} if kind != _SSM_TYPE else {}
    return {**fields, **architectures, "model_type": kind}


def _llama_fields(config: LlamaConfig, fields: dict[str, Any]) -> dict[str, Any]:
    fields.update(
        num_key_value_heads=int(config.kv_heads),
        rms_norm_eps=float(config.rms_norm_eps),
        rope_theta=float(config.rope_theta),
        hidden_act="silu",
    )
    if config.rope_scaling:
        fields["rope_scaling"]["rope_type"] = _SCALINGS[type(config.rope_scaling)]
    if config.model_type == "mistral":
        fields["sliding_window"] = None
    if config.mixer == "attention":
        del fields["mixer"]
    optional = ("head_dim", "rope_scaling", "attention_bias", "mlp_bias")
    return {name: value for name, value in fields.items() if value or name not in optional}


def _plain(fields: dict[str, Any]) -> dict[str, Any]:
    """Python's own numbers, should any be numpy's."""
    return {
        name: _plain(value) if isinstance(value, dict) else np.asarray(value).tolist()
        for name, value in fields.items()
    }
