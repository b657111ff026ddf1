"""A PyTorch test, watched as `record --torch` watches a script, and the fixtures that it shares."""

import pickle
import random
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from exactgrad.goldens.pinned_test import PinnedTest
from exactgrad.goldens.runs import OnStep, Outcome
from exactgrad.goldens.scripts import TORCH_SCRIPT, Pinning
from exactgrad.scripts.watch import Watcher
from exactgrad.torch.mode import exact, nesting
from exactgrad.torch_audit.record import Recording, seed_generators


class PinnedTorchTest(PinnedTest):
    recipe = TORCH_SCRIPT

    def watcher(self, on_step: OnStep) -> Watcher:
        return Recording(on_step)

    def start(self) -> None:
        super().start()
        assert self._pinning is not None
        self._pinning.watch.ending.starters.add("_pytest.runner")

    def stop(self) -> None:
        """The hooks stay: the test's fixtures began inside them, and have yet to be torn down."""
        if self._pinning:
            self._pinning.watch.is_running = False

    def outcome(self, pinning: Pinning) -> Outcome:
        pinning.watch.watcher.finished({})
        pinning.watch.coverage.collect()
        return pinning.outcome()


@contextmanager
def shared_fixture(name: str, at_teardown: Callable[[Callable[[], None]], None]) -> Iterator[None]:
    """Exact, and seeded by its name, so that two fixtures do not draw the same numbers."""
    before, block = _generators(), ExitStack()
    at_teardown(block.close)
    seed_generators(zlib.crc32(name.encode()))
    seeded = pickle.dumps(_generators())
    block.enter_context(exact())
    depth = nesting()
    yield
    if nesting() == depth:  # or else the fixture yields inside a block of its own, within ours
        block.close()
    if pickle.dumps(_generators()) == seeded:  # a fixture that draws nothing leaves no trace
        random.setstate(before[0])
        np.random.set_state(before[1])
        torch.set_rng_state(torch.from_numpy(before[2]))


def _generators() -> tuple[Any, Any, Any]:
    return random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()
