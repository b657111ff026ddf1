import sys
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from exactgrad.errors import ExactGradError, MissingDependencyError
from exactgrad.models.tokenizer import TextStream, load_tokenizer
from support.tiny_models import save_tokenizer


@pytest.fixture
def path(tmp_path):
    save_tokenizer(tmp_path / "tokenizer.json")
    return tmp_path / "tokenizer.json"


@pytest.mark.parametrize("is_bytes", [True, False])
def test_a_stream_gives_whole_characters(path, is_bytes):
    tokenizer = load_tokenizer(None if is_bytes else path, 256)
    stream = TextStream(tokenizer, tokenizer.encode("the 語語語".encode()))
    pieces = [stream.add(token) for token in tokenizer.encode("é😀\r\na".encode())]
    assert pieces == ["", "é", "", "", "", "😀", "", "\r\n", "a"]
    assert stream.add(tokenizer.encode("é".encode())[0]) + stream.flush() == "\ufffd"


def test_saved_truncation_padding_and_spelling_are_ignored(path):
    path.write_bytes(path.read_text("utf-8").replace("\n", "\r\n").encode("utf-8-sig"))
    ids = load_tokenizer(path, 258).encode(b"the the")
    assert (len(ids), ids[0], ids[2]) == (3, 257, 257)


def test_refusals(path, monkeypatch):
    with pytest.raises(ExactGradError, match="not UTF-8 at byte 1"):
        load_tokenizer(path, 258).encode(b"a\xff")
    with pytest.raises(ExactGradError, match="needs a tokenizer"):
        load_tokenizer(None, 258)
    path.write_text("{")
    with pytest.raises(ExactGradError, match="damaged"):
        load_tokenizer(path, 258)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(MissingDependencyError, match=r"exactgrad\[models\]"):
        load_tokenizer(path, 258)


@pytest.mark.parametrize("style", ["words", "no words"])
@pytest.mark.parametrize("middle", ["", "a" * 1501, " " * 900, "語😀" * 300], ids=len)
def test_a_long_text_is_encoded_in_pieces_to_the_same_ids(tmp_path, monkeypatch, style, middle):
    prose = "the  same bits,\n on <s> every machine: é 12345 aaaa " * 40
    whole = Tokenizer(models.BPE())
    if style == "words":
        whole.pre_tokenizer = pre_tokenizers.ByteLevel()
    else:
        whole.normalizer = normalizers.Prepend("▁")
    trainer = trainers.BpeTrainer(vocab_size=60, special_tokens=["<s>", "</s>"])
    whole.train_from_iterator([*prose.split("\n"), "語😀"], trainer)
    ends = [("<s>", 0), ("</s>", 1)]
    whole.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=ends)
    whole.save(str(tmp_path / "tokenizer.json"))
    monkeypatch.setattr("exactgrad.models.tokenizer._PIECE", 301)
    monkeypatch.setattr("exactgrad.models.tokenizer._OVERLAP", 100)
    text, tokenizer, sizes = (
        prose + middle + prose,
        load_tokenizer(tmp_path / "tokenizer.json", 60),
        [],
    )

    def encode(text, **settings):
        sizes.append(len(text))
        return whole.encode(text, **settings)

    tokenizer._inner = SimpleNamespace(encode=encode)
    assert list(tokenizer.encode(text.encode())) == whole.encode(text).ids
    assert max(sizes) <= 301 + 2 * len(middle)
