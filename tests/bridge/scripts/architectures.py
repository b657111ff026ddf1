"""Tiny random-weight architectures of transformers and timm, each trained for a step in each type.

Then come some ways to train. Each step is announced by a line.
"""

import sys
from unittest.mock import MagicMock

import torch
import transformers
from transformers import AutoConfig, AutoModel

TYPES = (torch.float32, torch.bfloat16)
SIZE = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 12}
TEXT = SIZE | {"vocab_size": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 4}
BOTH_HALVES = {"vocab_size": 16, "d_model": 8, "max_position_embeddings": 8} | {
    f"{half}_{key}": value
    for half in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 12}.items()
}
T5 = {"vocab_size": 16, "d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 1, "num_heads": 2}
PATCHES = SIZE | {"image_size": 8, "patch_size": 4}
WAVES = SIZE | {
    "conv_dim": (4, 4),
    "conv_stride": (3, 2),
    "conv_kernel": (4, 3),
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
    "mask_time_prob": 0.0,
}


def text():
    return {
        "input_ids": torch.randint(3, 16, (2, 5)),
        "attention_mask": torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]]),
    }


def translation():
    return text() | {"decoder_input_ids": torch.randint(3, 16, (2, 4))}


def images(side=8):
    return {"pixel_values": torch.randn(2, 3, side, side)}


def waves():
    return {"input_values": torch.randn(2, 60)}


def speech():
    extract = transformers.WhisperFeatureExtractor(4, hop_length=10, n_fft=40)
    sound = list(torch.randn(2, 160).numpy())
    features = extract(sound, sampling_rate=16000, max_length=160, return_tensors="pt")
    return {**features, "decoder_input_ids": torch.randint(3, 16, (2, 4))}


TRANSFORMERS = {
    "llama": (text, DECODER),
    "qwen3": (text, DECODER),
    "gemma2": (text, DECODER | {"sliding_window": 3}),
    "gpt2": (text, {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 8, "vocab_size": 16}),
    "gpt_neox": (text, TEXT | {"num_attention_heads": 1}),
    "bloom": (text, {"hidden_size": 8, "n_layer": 1, "n_head": 2, "vocab_size": 16}),
    "mamba": (text, {"hidden_size": 8, "num_hidden_layers": 1, "state_size": 2, "vocab_size": 16}),
    "bert": (text, TEXT | {"max_position_embeddings": 8}),
    "deberta-v2": (text, TEXT | {"max_position_embeddings": 8, "relative_attention": True}),
    "mixtral": (text, DECODER | {"num_local_experts": 3, "intermediate_size": 16}),
    "qwen3_moe": (
        text,
        DECODER | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    ),
    "t5": (translation, T5),
    "switch_transformers": (
        translation,
        T5 | {"num_decoder_layers": 1, "num_experts": 2, "num_sparse_encoder_layers": 1},
    ),
    "bart": (translation, BOTH_HALVES),
    "whisper": (
        speech,
        BOTH_HALVES
        | {"num_mel_bins": 4, "max_source_positions": 8, "max_target_positions": 8}
        | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1},
    ),
    "wav2vec2": (waves, WAVES),
    "wavlm": (waves, WAVES | {"num_buckets": 8}),
    "vit": (images, PATCHES),
    "dinov2": (lambda: images(12), PATCHES),  # of another size, so its positions are resized
    "clip_vision_model": (images, PATCHES),
    "swin": (
        images,
        {"image_size": 8, "patch_size": 2, "embed_dim": 4, "window_size": 2}
        | {"depths": [2], "num_heads": [2]},
    ),
    "resnet": (images, {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}),
}
TIMM = {
    "convnext_atto": {"dims": (4, 4, 4, 8), "depths": (1, 1, 1, 1)},
    "test_efficientnet": {"channel_multiplier": 0.1},
    "test_nfnet": {},
    "test_mambaout": {"dims": (4, 4, 4, 8), "depths": (1, 1, 1, 1)},
    "eva02_tiny_patch14_224": {"img_size": 32, "patch_size": 16, "embed_dim": 12, "depth": 1},
}


def import_timm():
    """timm imports these for image loaders and frozen batch norm, which go unused here."""
    parts = ("datasets", "ops", "ops.misc", "transforms", "transforms.functional")
    blanks = {"PIL": MagicMock(__version__="11.0"), "torchvision": MagicMock()}
    blanks |= {f"torchvision.{part}": MagicMock() for part in parts}
    blanks["torchvision.ops.misc"].FrozenBatchNorm2d = type("Unused", (torch.nn.Module,), {})
    sys.modules.update(blanks)
    import timm

    for name in blanks:
        del sys.modules[name]
    return timm


def built(name, dtype):
    """The model, and a function that runs it on random inputs."""
    if name in TIMM:
        model = import_timm().create_model(name, num_classes=3, **TIMM[name]).to(dtype)
        return model, lambda: model(torch.randn(2, 3, 32, 32, dtype=dtype))
    draw, options = TRANSFORMERS[name]
    model = AutoModel.from_config(AutoConfig.for_model(name, **options), dtype=dtype)
    inputs = {key: x.to(dtype) if x.is_floating_point() else x for key, x in draw().items()}
    return model, lambda: model(**inputs).last_hidden_state


def train(name, dtype):
    model, run = built(name, dtype)
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.1)
    outputs = run()
    assert {weight.dtype for weight in model.parameters()} >= {dtype}
    loss = torch.nn.functional.mse_loss(outputs, torch.randn_like(outputs))
    loss.backward()
    optimizer.step()
    assert all(weight.isfinite().all() for weight in model.parameters())


def autocast(dtype):
    model, run = built("llama", torch.float32)
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu", 256)
    with torch.autocast("cpu", dtype):
        loss = run().sin().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()


def running_total(dtype):
    weight, total = torch.randn(40, dtype=dtype, requires_grad=True), torch.zeros(()).double()
    for _ in range(3):
        total = total + (weight * torch.randn(40)).tanh().sum(dtype=torch.float64)
    (total / 3).backward()


def muon(dtype):
    """With orthogonal weights, and inputs that are mixed by a draw from Beta."""
    model = torch.nn.Linear(12, 8, bias=False)
    torch.nn.init.orthogonal_(model.weight)
    optimizer = torch.optim.Muon(model.to(dtype).parameters())
    mixed = torch.lerp(*torch.randn(2, 5, 12), torch.distributions.Beta(0.4, 0.4).sample((5, 1)))
    model(mixed.to(dtype)).square().mean().backward()
    optimizer.step()


def fine_tuning(dtype):
    model, run = built("llama", dtype)
    optimizer = torch.optim.AdamW(model.parameters())
    run().sin().mean().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    for name in [*TRANSFORMERS, *TIMM]:
        for dtype in TYPES:
            print("architecture", name, dtype)
            train(name, dtype)
    for way in (autocast, running_total, muon, fine_tuning):
        for dtype in (torch.bfloat16, torch.float16 if way is autocast else torch.float32):
            print("way", way.__name__, dtype)
            way(dtype)
