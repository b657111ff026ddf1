import pytest

from exactgrad.errors import ExactGradError
from exactgrad.models.tokenizer import ByteTokenizer
from exactgrad.recipes.datasets import Dataset, packed, spell, unspell

LINES = '{"text": "é\u2028"}\n{"ids": [1, 2, 3], "labels": [-100, 2, 3]}\n'
SPELLED = "195 169 226 128 168; 1 2 3 / -100 2 3"
SAVINGS = [
    str.encode,
    lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    lambda text: text.replace("\n", "\r").encode("utf-16"),
    lambda text: text.rstrip("\n").encode(),
    lambda text: f"{text}\n\n".encode(),
]


@pytest.fixture
def read(tmp_path):
    def read(data, name="data", form=None):
        (tmp_path / name).write_bytes(data)
        return Dataset(tmp_path / name, 256, ByteTokenizer).examples(form)

    return read


@pytest.mark.parametrize("save", SAVINGS)
def test_the_way_a_file_is_saved_does_not_count(read, save):
    assert spell(read(save(LINES))) == SPELLED
    assert spell(read(save("é\nb\n"))) == "195 169 10 98"


@pytest.mark.parametrize(
    "text",
    [
        '{"Input_IDs": [1.0, 2], "labels": null, "id": 7}\n\n\ufeff{"text": "a", "labels": 1}',
        '[\n {"ids": [1, 2]},\n {"text": "a"}\n]',
        '{"input_ids": [0, 1, 2], "attention_mask": [0, 1, 1]}\n"a"',
    ],
)
def test_other_layouts(read, text):
    assert spell(read(text.encode(), "data.JSONL")) == "1 2; 97"


def test_the_form_can_be_forced_and_spelling_loses_nothing(read):
    assert spell(read(b'{"', form="text")) == "123 34"
    assert packed(unspell(SPELLED)) == packed(read(LINES.encode()))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b" \r\n", "is empty"),
        (b"caf\xe9", "not UTF-8"),
        (b'{"text": "a"}\n{"text": "b\n', "line 2: bad JSON"),
        (b'{"prompt": "a"}', "needs a string"),
        (b'{"ids": [1, true]}', "whole numbers"),
        (b'{"ids": [1, 256]}', "the id 256 is outside"),
        (b'{"ids": [1, 1e30]}', "huge number"),
        (b'{"ids": [1, 2], "labels": [1, -1]}', "the label -1 is outside"),
        (b'{"ids": [1, 2], "labels": [1]}', "1 labels for 2 ids"),
        (b'{"text": "ab", "labels": [1, 2]}', "go with"),
        (b'{"text": "\\ud800"}', "broken escape"),
    ],
)
def test_refusals(read, data, cause):
    with pytest.raises(ExactGradError, match=cause):
        read(data)
