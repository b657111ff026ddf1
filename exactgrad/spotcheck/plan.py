"""Which results are checked. It depends on the auditor's seed, and on nothing about the machine."""

import hashlib
import secrets
from dataclasses import dataclass, field

from exactgrad.errors import ArgumentError

MAX_COUNT = 1_000_000
MAX_SEED = 2**64 - 1


def fresh_seed() -> int:
    # Under 2⁵³, so that any reader of JSON keeps every digit.
    return secrets.randbits(53)


@dataclass(frozen=True)
class SpotPlan:
    count: int
    seed: int = field(default_factory=fresh_seed)

    def __post_init__(self) -> None:
        if not 1 <= self.count <= MAX_COUNT:
            raise ArgumentError(f"a spot check takes from 1 to {MAX_COUNT:,} elements of a call")
        if not 0 <= self.seed <= MAX_SEED:
            raise ArgumentError(f"a spot check's seed must be from 0 to {MAX_SEED}")


class Sampler:
    """One call's random numbers. A step gets the same ones whichever steps ran before it."""

    def __init__(self, seed: int, call: str) -> None:
        self._key = f"exactgrad spot check {seed} {call}"
        self._draws = 0

    def _below(self, limit: int) -> int:
        self._draws += 1
        digest = hashlib.sha256(f"{self._key} {self._draws}".encode()).digest()
        return int.from_bytes(digest, "big") % limit

    def sample(self, count: int, limit: int) -> list[int]:
        """`count` different numbers below `limit`, or all of them, ascending. Floyd's method."""
        if count >= limit:
            return list(range(limit))
        chosen: set[int] = set()
        for top in range(limit - count, limit):
            number = self._below(top + 1)
            chosen.add(top if number in chosen else number)
        return sorted(chosen)
