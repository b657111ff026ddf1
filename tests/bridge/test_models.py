"""Unmodified models train inside the mode, and stay close to plain PyTorch."""

from copy import deepcopy

import pytest
import torch
import transformers as hf
from torch import nn

import exactgrad as eg
from exactgrad.torch import exact
from support.torch_cases import bits, normal

IDS = torch.arange(18).view(2, 9) * 7 % 29 + 1
MASK = torch.tensor([[1] * 9, [1] * 6 + [0] * 3])
TEXT = {"input_ids": IDS, "attention_mask": MASK, "labels": IDS.masked_fill(MASK == 0, -100)}
SIZES = {"vocab_size": 31, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
IMAGES, CLASSES = normal(4, 2, 6, 6), torch.tensor([0, 2, 1, 2])


def llama(p, attention):
    sizes = {**SIZES, "intermediate_size": 24, "num_key_value_heads": 2}
    config = hf.LlamaConfig(**sizes, attention_dropout=p, attn_implementation=attention)
    return hf.LlamaForCausalLM(config)


def gpt2(p):
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), p)
    return hf.GPT2LMHeadModel(hf.GPT2Config(**SIZES, **rates, bos_token_id=0, eos_token_id=0))


def bert(p):
    rates = {"hidden_dropout_prob": p, "attention_probs_dropout_prob": p}
    return hf.BertForMaskedLM(hf.BertConfig(**SIZES, **rates, intermediate_size=24))


def mlp(p):
    return nn.Sequential(nn.Flatten(), nn.Linear(72, 9), nn.Tanh(), nn.Dropout(p), nn.Linear(9, 3))


def cnn(p):
    block = [nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2)]
    head = [nn.Dropout2d(p), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)]
    return nn.Sequential(*block, *head)


def encoder(p):
    layer = nn.TransformerEncoderLayer(36, 2, 8, p, batch_first=True)
    return nn.Sequential(nn.Flatten(2), layer, nn.Flatten(), nn.Linear(72, 3))


MODELS = {
    "llama-eager": lambda p: llama(p, "eager"),
    "llama-sdpa": lambda p: llama(p, "sdpa"),
    **{build.__name__: build for build in (gpt2, bert, mlp, cnn, encoder)},
}
every_model = pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)


def loss_of(model):
    if isinstance(model, nn.Sequential):
        return nn.functional.cross_entropy(model(IMAGES), CLASSES)
    return model(**TEXT).loss


def train(model, kind, lr):
    optimizer, losses = kind(model.parameters(), lr=lr), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(loss_of(model))
        losses[-1].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return [*losses, *model.state_dict().values()]


@every_model
def test_trains_as_in_plain_pytorch_and_infers_alike_in_every_mode(build):
    torch.manual_seed(0)
    model = build(0.0)
    plain = train(deepcopy(model), torch.optim.SGD, 0.1)
    with exact():
        ours = train(model, torch.optim.SGD, 0.1)
        tracked = loss_of(model.eval())
        with torch.no_grad():
            untracked = loss_of(model)
        with torch.inference_mode():
            inferred = loss_of(model)
    torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-5)
    assert ours[2] < ours[0]
    assert bits([tracked]) == bits([untracked]) == bits([inferred])


@every_model
def test_with_dropout_the_seed_alone_decides_the_bits(build):
    def run(seed, backend):
        with exact(), eg.use_backend(backend):
            torch.manual_seed(seed)
            return bits(train(build(0.2), torch.optim.AdamW, 0.01))

    fastest = eg.available_backends()[-1]
    assert run(0, fastest) == run(0, "numpy") != run(1, fastest)


def test_a_bfloat16_checkpoint_loads_and_generates(tmp_path):
    torch.manual_seed(0)
    llama(0.0, "sdpa").bfloat16().save_pretrained(tmp_path)
    prompt = {"input_ids": IDS, "attention_mask": MASK.flip(1), "max_new_tokens": 4}

    def load():
        return hf.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)

    greedy, beams = load().generate(**prompt), load().generate(**prompt, num_beams=2)
    with exact():
        model, samples = load(), []
        assert torch.equal(model.generate(**prompt), greedy)
        assert torch.equal(model.generate(**prompt, num_beams=2), beams)
        for seed in (0, 0, 1):
            torch.manual_seed(seed)
            choices = {"top_k": 20, "top_p": 0.9, "temperature": 0.7, "repetition_penalty": 1.1}
            samples.append(model.generate(**prompt, do_sample=True, **choices).tolist())
        assert samples[0] == samples[1] != samples[2]
        wide = loss_of(model).item()
        assert 0 < abs(loss_of(model.bfloat16()).item() - wide) < wide / 100
