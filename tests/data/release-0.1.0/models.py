"""With no arguments, saves a GPT-2. Otherwise prints the digest of each named model's logits."""

import hashlib
import sys

import exactgrad as eg


def save_gpt2():
    from tokenizers import Tokenizer, decoders, pre_tokenizers
    from tokenizers.models import BPE

    merges = [("h", "e"), ("t", "he")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(BPE({piece: n for n, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    config = eg.models.GPT2Config(len(pieces), 8, 4, 1, 2)
    model = eg.models.GPT2(config, generator=eg.random.Generator(0))
    eg.models.save(model, "gpt2.safetensors")
    eg.models.save(model, "gpt2")
    tokenizer.save("gpt2/tokenizer.json", pretty=False)


if len(sys.argv) == 1:
    save_gpt2()
for name in sys.argv[1:]:
    logits = eg.models.load(name)([5, 6, 7])
    print(hashlib.sha256(logits.bits().astype("<u4").tobytes()).hexdigest(), name)
