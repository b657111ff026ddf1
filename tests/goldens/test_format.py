import json
import re

import pytest

from exactgrad.errors import FileError
from exactgrad.goldens.format import golden_bytes, parse_golden
from exactgrad.goldens.record import record
from exactgrad.goldens.verify import verify
from support.goldens import HEADER, RUN, tiny_document, tiny_golden


def test_every_backend_writes_the_same_bytes(backend):
    assert golden_bytes(record(HEADER, RUN)) == golden_bytes(tiny_golden())


def in_other_case(text):
    return re.sub(r'(?<=: )"[0-9a-fA-F ]{8,}"', lambda found: found[0].swapcase(), text)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: json.dumps(json.loads(text), indent="\t", sort_keys=True).encode(),
        lambda text: json.dumps(json.loads(text), separators=",:").encode(),
        lambda text: re.sub(r"(?<=: )\d+", r"\g<0>.0", text).encode(),
        lambda text: in_other_case(text).encode(),
    ],
)
def test_any_spelling_reads_as_the_original(save):
    data = golden_bytes(tiny_golden())
    assert golden_bytes(parse_golden(save(data.decode()), "g")) == data


def test_a_golden_cut_anywhere_is_called_truncated():
    data = golden_bytes(tiny_golden())
    for length in [*range(1, len(data) - 2, 211), len(data) - 2]:
        with pytest.raises(FileError, match="truncated"):
            parse_golden(data[:length], "g")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b" \r\n", "is empty"),
        (b"\x80\x04pickle", "not a golden"),
        (b"hello", "not JSON"),
        (b"[]", "not a golden"),
        (b'{"a": 1}', "not a golden"),
        (b'{"a": 1, "a": 1}', "appears twice"),
        (b'{"a": 1,, }', "line 1, column 9"),
        (b"{\n<<<<<<< HEAD\n}", "merge conflict"),
        (b"[" * 100_000, "nesting"),
        (b"9" * 100_000, "long number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_refused(data, cause):
    with pytest.raises(FileError, match=cause):
        parse_golden(data, "g")


def emptied(golden):
    golden.update(steps=1, results=[{"step": 1, "digest": "0" * 64}])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda g: g.update(format_version=3, extra=1), "newer exactgrad.*format version 3"),
        (lambda g: g.update(numerics_version=3), "newer exactgrad.*numerics version 3"),
        (lambda g: g.update(format_version=True), "must be a whole number"),
        (lambda g: g.update(results=[]), "nothing to compare"),
        (emptied, "nothing to compare"),
        (lambda g: g["results"].pop(), "step 4 of 4 are missing"),
        (lambda g: g["results"].pop(1), "step 2 of 4 are missing"),
        (lambda g: g["results"].append(g["results"][-1]), "yet results for step 4"),
        (lambda g: g.update(steps=10**15), "step 5 of"),
        (lambda g: g.update(stride=0), "stride cannot be 0"),
        (lambda g: g.pop("order"), "order is missing"),
        (lambda g: g["results"][1].update(los="1"), r'results\[1\]."los" is not a field'),
        (lambda g: g["results"][1].update(digest="abc"), "64 hex digits"),
        (lambda g: g["results"][1].update(marks=""), "marks must be"),
        (lambda g: g["results"][1].update(loss="1.5"), "but loss_bits"),
        (lambda g: g["results"][0]["outputs"][0].update(values="3F800000"), "contradict"),
        (lambda g: g["results"][0]["outputs"][0].update(shape=[-1]), "list of sizes"),
    ],
)
def test_damage_is_named(damage, cause):
    document = tiny_document()
    damage(document)
    with pytest.raises(FileError, match=cause):
        parse_golden(json.dumps(document).encode(), "g")


def flipped(digits):
    return ("1" if digits[0] == "0" else "0") + digits[1:]


@pytest.mark.parametrize(
    ("step", "edit"),
    [
        (2, lambda entry: entry.update(digest=flipped(entry["digest"]))),
        (2, lambda entry: entry.update(marks=flipped(entry["marks"]))),
        (3, lambda entry: entry.update(loss="1", loss_bits="3F800000")),
        (3, lambda entry: (entry.pop("loss"), entry.pop("loss_bits"))),
        (3, lambda entry: entry.update(name="other")),
        (4, lambda entry: entry.update(checkpoint=flipped(entry["checkpoint"]))),
        (4, lambda entry: entry["state"][0].update(digest="0" * 64)),
        (4, lambda entry: entry["state"][0].update(name="other")),
        (4, lambda entry: entry["state"][0].update(shape=[1])),
        (4, lambda entry: entry["gradients"].pop()),
    ],
)
def test_every_part_of_the_verdict_is_compared(step, edit):
    document = tiny_document()
    edit(document["results"][step - 1])
    golden = parse_golden(json.dumps(document).encode(), "g")
    assert verify(golden, RUN, "numpy").difference.step == step


def test_nodes_are_no_part_of_the_verdict():
    document = tiny_document()
    document["nodes"] = [node | {"digest": "0" * 16} for node in document["nodes"][3:]]
    golden = parse_golden(json.dumps(document).encode(), "g")
    assert verify(golden, RUN, "numpy").difference is None
