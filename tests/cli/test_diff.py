import gzip
import io
import itertools
import json
import os
import pickle
import tracemalloc
import zipfile
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from exactgrad.backends.selection import use_backend
from exactgrad.diff.dumps import compare_dumps
from exactgrad.diff.encodings import native_long_double
from exactgrad.diff.readers import opened
from exactgrad.goldens.format import write_golden
from exactgrad.goldens.record import record
from support.goldens import (
    HEADER,
    RUN,
    assert_refused,
    exactgrad,
    good_value,
    plant_fault,
    tiny_golden,
)

FORMS = ["npy", "npy-fortran", "npy-big", "npz", "npz-fortran", "deflated-fortran-big", "safe"]


def save(name, form="npz", **arrays):
    """Under a name that says nothing of the format."""
    if "big" in form:
        arrays = {key: x.astype(x.dtype.newbyteorder(">")) for key, x in arrays.items()}
    if "fortran" in form:
        arrays = {key: x.copy("F") for key, x in arrays.items()}
    if form == "safe":
        save_file(arrays, name)
        return name
    with open(name, "wb") as file:
        if form.startswith("npy"):
            np.save(file, *arrays.values())
        else:
            (np.savez if form.startswith("npz") else np.savez_compressed)(file, **arrays)
    return name


def report(*args, status=1):
    result = exactgrad("diff", *args, "--json")
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def compared(chunk):
    with opened("a") as a, opened("b") as b:
        return compare_dumps(a, b, chunk=chunk).tensors[0]


def bumped(array, steps):
    return (array.view(f"u{array.itemsize}") + np.array(steps, f"u{array.itemsize}")).view(
        array.dtype
    )


@pytest.mark.parametrize("shape", [(23, 17), (5, 1, 7, 6), (2, 90), (90, 2), (40,)])
def test_every_mix_of_forms_finds_the_same(shape):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape).astype(np.float32)
    steps = rng.integers(1, 99, shape) * (rng.random(shape) < 0.1)
    y, first = bumped(x, steps), tuple(np.argwhere(steps)[0])
    for left, right in itertools.product(FORMS, repeat=2):
        save("a", left, x=x), save("b", right, x=y)
        found = compared(chunk=30)
        assert found.first == (first, x.view(np.uint32)[first], y.view(np.uint32)[first])
        assert found.statistics[:2] == (x.size, np.count_nonzero(steps))
        assert found.statistics.largest_ulp == steps.max()


@pytest.mark.parametrize("forms", [("npy", "safe"), ("deflated", "deflated-fortran")])
def test_memory_does_not_grow_with_the_file(forms):
    x = np.ones((1024, 1024))
    steps = (np.arange(x.size).reshape(x.shape) // 64 + 1) << 20  # too large to be just counted
    save("a", forms[0], x=x), save("b", forms[1], x=bumped(x, steps))
    tracemalloc.start()
    try:
        found = compared(chunk=1 << 13)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert found.statistics.median_ulp == 8192 << 20
    assert peak < x.nbytes // 3


def test_the_report_for_people():
    x = np.array([[1, 0, np.nan], [2, 3, 4]], np.float32)
    y = bumped(x, [[0, 1 << 31, 1], [1, 1, 5]])
    save("a", x=x, gone=x, turned=x, same=x, ids=np.arange(2), half=x[1])
    save("b", "safe", x=y, new=x, turned=x.T.copy(), same=x, ids=x[0, :2], half=x[1].astype("f2"))
    result = exactgrad("diff", "a", "b")
    assert result.exit_code == 1
    assert result.output.splitlines() == [
        "first difference: x at [0, 1]",
        "  A  00000000 (0.0)",
        "  B  80000000 (-0.0)",
        "",
        "x: float32, shape (2, 3)",
        "  5 of 6 differ (83.3%)",
        "  first at [0, 1]: 00000000 (0.0) in A, 80000000 (-0.0) in B",
        "  1 only in the sign of zero",
        "  1 only in NaN bits",
        "  ULP of float32: median 1, largest 5",
        f"      1  2  {'#' * 30}",
        "    2-3  0",
        f"    4-7  1  {'#' * 15}",
        "turned: shape (2, 3) in A, (3, 2) in B",
        f"ids: {np.arange(2).dtype} in A, float32 in B",
        "half: the same values, float32 in A, float16 in B",
        "only in A: gone",
        "only in B: new",
        "DIFFERENT: of 7 tensors, 3 different, 2 the same, 1 only in A, 1 only in B",
    ]


@pytest.mark.parametrize(
    ("x", "y", "allowed", "status"),
    [
        (1.0, 1.0, 0, "same"),
        (0.0, -0.0, 0, "within"),
        (np.nan, -np.nan, 0, "within"),
        (np.float32(0.1), 0.1, 0, "within"),
        (1.0, 1 + 2.0**-51, 2, "within"),
        (1.0, 1 + 2.0**-51, 1, "different"),
        (1.0, np.nan, 1 << 70, "different"),
        (7, 8, 5, "different"),
        (True, False, 5, "different"),
        ([1.0], 1.0, 5, "different"),
        (np.zeros((0, 3)), np.zeros((0, 3)), 0, "same"),
    ],
)
def test_max_ulp(x, y, allowed, status):
    save("a", "npy", x=np.array(x)), save("b", "npy", x=np.array(y))
    assert report("a", "b", "--max-ulp", allowed, status=status == "different")["status"] == status
    assert exactgrad("diff", "a", "b").exit_code == (status != "same")


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_ulps_are_those_of_the_narrower_format(name):
    x = np.array([1, 1.5], getattr(ml_dtypes, name))
    save("a", "safe", x=bumped(x, [0, 3])), save("b", x=x.astype(np.float64))
    (found,) = report("a", "b")["tensors"]
    assert (found["ulp_format"], found["largest_ulp"], found["share"]) == (name, 3, 0.5)
    assert found["first"]["b_bits"] == "3FF8000000000000"


@pytest.mark.skipif(not native_long_double(), reason="long double is neither x87 nor binary128")
@pytest.mark.parametrize("form", ["npy", "npy-fortran-big"])
def test_long_doubles(form):
    x = np.array([[1, -2], [0, 3]], np.longdouble) / 3
    y = np.nextafter(x, np.array([[x[0, 0], 9], [-1, 9]], np.longdouble))
    save("a", "npy", x=x), save("b", form, x=y), save("c", "npy", x=x.astype(np.float64))
    (found,) = report("a", "b")["tensors"]
    assert (found["differing"], found["largest_ulp"]) == (3, 1)
    assert np.longdouble(found["first"]["b"]) == y[0, 1]
    assert report("a", "c", "--max-ulp", 0, status=0)["tensors"][0]["rounding"] == 2


def npy_bytes(descr="<f4", shape=(2,), values=bytes(8)):
    file = io.BytesIO()
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    return file.getvalue() + values


def test_the_long_doubles_of_other_machines():
    def write(name, bits):
        Path(name).write_bytes(npy_bytes("<f16", (), bits.to_bytes(16, "little")))

    one = 0x3FFF << 64 | 1 << 63
    write("a", one), write("b", 0xABCDEF << 80 | one)  # only the padding differs
    assert report("a", "b", "--long-double", "x87", status=0)["notes"]
    write("a", 0x3FFF << 112), write("b", (0x3FFF << 112) + (1 << 70))
    found = report("a", "b", "--long-double", "binary128")
    assert (found["first"]["a"], found["tensors"][0]["median_ulp"]) == ("1", 1 << 70)
    assert_refused(exactgrad("diff", "a", "b", "--long-double", "x87"), "not x87 numbers")


def test_choosing_and_listing_tensors():
    names = [f"layer.{n}" for n in range(12)]
    save("a", "safe", **dict.fromkeys(names, np.zeros(1)))
    save("b", **dict.fromkeys(names, np.ones(1))), save("c", "npy", x=np.zeros(1))
    assert [tensor["name"] for tensor in report("a", "b")["tensors"]] == names
    assert "and 2 more that differ" in exactgrad("diff", "a", "b").output
    assert "layer.11" in exactgrad("diff", "a", "b", "--all").output
    assert len(report("a", "b", "--only", "*.1?")["tensors"]) == 2
    assert report("c", "a", "--only", "layer.3", status=0)["status"] == "same"
    assert_refused(exactgrad("diff", "a", "c"), "choose one with --only")
    assert_refused(exactgrad("diff", "a", "b", "--only", "nothing"), "matches no tensor")


def test_a_name_cannot_drive_the_terminal():
    save("a", x=np.ones(1)), save("b", "safe", **{"\x1b[2J\nsame": np.ones(1)})
    assert "only in B: \\x1b[2J\\nsame\n" in exactgrad("diff", "a", "b").output


class Loud:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def zipped(name, data, method=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        archive.writestr(name, data)
    return file.getvalue()


def safe_bytes(dtype="F32", shape=(2,), end=8, room=0):
    entry = {"dtype": dtype, "shape": shape, "data_offsets": [0, end]}
    header = json.dumps({"x": entry}).ljust(room).encode()
    return len(header).to_bytes(8, "little") + header + bytes(8)


BAD_FILES = [
    *((pickle.dumps({"x": Loud()}, protocol), "is a pickle") for protocol in range(6)),
    (zipped("model/data.pkl", pickle.dumps(Loud())), "holds a pickle"),
    (npy_bytes("|O", (), pickle.dumps(Loud())), "object array"),
    (zipped("x.npy", npy_bytes([("f", "|O")], (), pickle.dumps(Loud()))), "object array"),
    (npy_bytes("<c8", (1,)), 'the type "<c8"'),
    (npy_bytes("<V2", (4,)), "save those as safetensors"),
    (npy_bytes(shape=(1 << 40,)), "truncated or damaged"),
    (npy_bytes(shape=(1,)), "it has 8 bytes of values"),
    (npy_bytes(shape=(-2, -1)), "damaged header"),
    (zipped("x.npy", npy_bytes(shape=(1 << 40,))), "truncated or damaged"),
    (zipped("x.npy", npy_bytes(), zipfile.ZIP_BZIP2), "other than deflate"),
    (zipped("notes.txt", "hello"), "not a numpy array"),
    (zipped("folder/", ""), "no tensor"),
    (safe_bytes(shape=(1 << 40,)), "truncated or damaged"),
    (safe_bytes(end=1 << 40), "truncated"),
    (safe_bytes(shape=(9,) * 5000), "absurd"),
    (safe_bytes("C64", (1,)), 'the type "C64"'),
    (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    (b"1.0,2.0\n", "not a golden, nor"),
    (b"", "empty"),
]


@pytest.mark.parametrize(("data", "cause"), BAD_FILES, ids=range(len(BAD_FILES)))
def test_a_bad_file_is_refused(data, cause):
    Path("bad").write_bytes(data)
    assert_refused(exactgrad("diff", save("a", x=np.zeros(2, np.float32)), "bad"), cause)
    assert not os.path.exists("unpickled")


@pytest.mark.parametrize("room", [ord("{"), 0x0280, 0x4B50])
def test_a_header_length_may_look_like_another_format(room):
    Path("a").write_bytes(safe_bytes(room=room))
    assert report("a", "a", status=0)["status"] == "same"


@pytest.mark.parametrize("form", ["npy", "deflated", "safe"])
def test_every_truncation_is_refused(form):
    data = Path(save("a", form, x=np.ones(2))).read_bytes()
    for length in range(len(data)):
        Path("b").write_bytes(data[:length])
        assert_refused(exactgrad("diff", "a", "b"), " b")


@pytest.mark.parametrize("form", ["npz", "deflated"])
def test_no_damaged_byte_of_an_archive_passes_for_other_values(form):
    data = Path(save("a", form, x=np.arange(3.0))).read_bytes()
    for place in range(len(data)):
        Path("b").write_bytes(data[:place] + bytes([data[place] ^ 0x55]) + data[place + 1 :])
        if (result := exactgrad("diff", "a", "b")).exit_code:
            assert_refused(result, "cannot read b")


def test_damage_at_the_end_of_a_long_member_is_found():
    data = Path(save("a", x=np.arange(9000.0))).read_bytes()
    Path("b").write_bytes(data.replace(np.float64(8999).tobytes(), bytes(8)))
    assert_refused(exactgrad("diff", "a", "b"), "CRC")


@pytest.mark.parametrize("step", [1, 3])
def test_a_planted_fault_is_found_in_goldens_and_in_dumps(monkeypatch, step):
    dump = ["verify", "g.json", "--data", "text.txt", "--backend", "numpy", "--dump-step", step]
    assert exactgrad(*dump, "--dump", "a").exit_code == 0
    right, wrong = plant_fault(monkeypatch, "matmul", good_value(RUN, step, "matmul_nt"))
    with use_backend("numpy"):
        write_golden(record(HEADER, RUN), "h.json")
    exactgrad(*dump, "--dump", "b")
    first, found = report("a", "b")["first"], report("g.json", "h.json")
    assert (first["a_bits"], first["b_bits"]) == (f"{right:08X}", f"{wrong:08X}")
    assert (found["what_ran"], found["difference"]["step"]) == ([], step)
    assert found["difference"]["tensors"]
    if step == 1:
        node = found["difference"]["node"]
        assert first["name"] == "nodes/{number:06}/forward/{module}/matmul_nt".format(**node)
    else:
        assert f"--dump-step {step}" in found["notes"][0]


def test_goldens_say_what_differs_in_what_ran():
    lines = exactgrad("diff", "mlp-affine", "mlp-sequential").output.splitlines()
    assert '  order: "runs" in A, "sequential" in B' in lines
    assert not any("this run" in line or "the golden" in line for line in lines)
    golden = tiny_golden()
    write_golden(replace(golden, entries=golden.entries[:1]), "h.json")
    found = report("g.json", "h.json")
    assert found["what_ran"] == [{"what": "steps", "a": 4, "b": 1}]
    assert (found["agreed"], found["difference"]) == (1, None)


def test_goldens_list_missing_names_and_changed_shapes():
    golden = tiny_golden()
    gone, turned, *rest = golden.entries[0].pins
    entry = replace(golden.entries[0], pins=[turned._replace(shape=(99,), values=None), *rest])
    write_golden(replace(golden, entries=[entry]), "h.json")
    found = report("g.json", "h.json")
    assert found["only_in_a"] == [f"{gone.kind}/{gone.name}"]
    assert found["changed_shapes"] == {f"{turned.kind}/{turned.name}": [list(turned.shape), [99]]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_golden_as_an_editor_saved_it(encoding):
    Path("h").write_text(Path("g.json").read_text(), encoding, newline="\r\n")
    result = exactgrad("diff", "g.json", "h")
    assert (result.exit_code, result.output) == (0, "same: the bits of 4 steps\n")


def test_what_cannot_be_compared():
    assert_refused(exactgrad("diff", save("a", x=np.ones(1)), "g.json"), "is a golden and a a dump")
    assert_refused(exactgrad("diff", "g.json", "g.json", "--max-ulp", 1), "hold digests")
    assert_refused(exactgrad("diff", "a", "nowhere"), "no such file")
    assert_refused(exactgrad("diff", "a", "."), "folder")


@pytest.mark.parametrize(
    ("form", "extra"),
    [("npz", np.array("a note")), ("npz", np.array({"lr": 1})), ("safe", np.ones(2, np.complex64))],
)
def test_only_leaves_out_an_entry_that_cannot_be_compared(form, extra):
    save("a", form, x=np.float32([1, 2]), extra=extra)
    save("b", form, x=np.float32([1, 3]))
    assert report("a", "b", "--only", "x")["first"]["index"] == [1]
    for only in ([], ["--only", "*"], ["--only", "extra"]):
        error = report("b", "a", *only, status=2)["error"]
        assert error.startswith('cannot read a: "extra"')
        assert error.endswith("--only can leave it out")


def test_a_compressed_dump_is_named_as_such():
    Path("b").write_bytes(gzip.compress(Path(save("a", "npy", x=np.ones(2))).read_bytes()))
    assert "unpack it first" in report("a", "b", status=2)["error"]


@pytest.mark.parametrize("descr", ["=f4", "|?", "f4", ">i2"])
def test_every_spelling_of_a_type_that_numpy_reads(descr):
    values = np.array([0, 1], descr)
    Path("a").write_bytes(npy_bytes(descr, (2,), values.tobytes()))
    assert report("a", save("b", "npy", x=values), status=0)["status"] == "same"
    assert report("a", save("c", "npy", x=values[::-1]))["status"] == "different"


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_version_of_npy(version):
    with open("a", "wb") as file:
        np.lib.format.write_array(file, np.arange(3.0), version)
    assert report("a", save("b", "npy", x=np.arange(3.0)), status=0)["status"] == "same"


def test_the_long_doubles_of_32_bit_x86():
    one = 0x3FFF << 64 | 1 << 63
    Path("a").write_bytes(npy_bytes("<f12", (), one.to_bytes(12, "little")))
    Path("b").write_bytes(npy_bytes("<f12", (), (one + 1).to_bytes(12, "little")))
    assert report("a", "b")["tensors"][0]["median_ulp"] == 1
