"""Each bundled golden on each backend of its tier."""

import pytest

from exactgrad.backends.selection import BACKEND_NAMES
from exactgrad.goldens import bundled
from exactgrad.goldens.format import golden_bytes, read_golden
from exactgrad.goldens.targets import RunInputs, load_targets
from exactgrad.goldens.verify import verify
from exactgrad.recipes import BUNDLED

PAIRS = [
    (name, backend)
    for name, item in BUNDLED.items()
    for backend in BACKEND_NAMES
    if bundled.is_checked_on(item, backend)
]


@pytest.mark.parametrize(("name", "backend"), PAIRS, indirect=["backend"])
def test_golden(name, backend):
    (subject,) = load_targets([str(bundled.path_of(name))], RunInputs())
    verdict = verify(subject.golden, subject.run, backend)
    assert verdict.difference is None, "\n".join(verdict.difference.lines())
    assert verdict.backends == {backend}


def test_no_golden_is_missing_or_orphaned():
    assert sorted(path.stem for path in bundled.folder().glob("*.json")) == sorted(BUNDLED)


@pytest.mark.parametrize("name", BUNDLED)
def test_a_golden_is_what_the_bundle_asks_for_and_laid_out_as_regen_does(name):
    path = bundled.path_of(name)
    golden = read_golden(path)
    assert golden.header == bundled.header_and_run(BUNDLED[name])[0]
    assert golden_bytes(golden) == path.read_bytes()
