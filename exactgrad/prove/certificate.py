"""The record of a proof: what was asked, where it ran, and how far it has come."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from exactgrad.goldens.chain import digest_of_group
from exactgrad.io.documents import DamageError, Fields, Format
from exactgrad.io.files import PathLike, write_atomically
from exactgrad.prove.proof import Counterexample, Tally

CERTIFICATE = Format("certificate", version=1)
PROVED, DISPROVED, INCOMPLETE = "proved", "disproved", "incomplete"


class Claim(NamedTuple):
    """One operation's part."""

    method: str
    pieces: Sequence[str]
    done: dict[str, Tally]

    @property
    def is_complete(self) -> bool:
        return len(self.done) == len(self.pieces)

    @property
    def tally(self) -> Tally:
        return Tally.of([self.done[piece] for piece in self.pieces if piece in self.done])


class Share(NamedTuple):
    """The pieces of each operation that workers of one kind checked."""

    machine: Mapping[str, str]
    pieces: dict[str, list[str]]


@dataclass
class Certificate:
    backends: Sequence[str]
    machine: Mapping[str, str]
    claims: Mapping[str, Claim]
    counterexample: Counterexample | None = field(default=None)
    shares: list[Share] = field(default_factory=list)  # the other pieces are `machine`'s own

    def credit(self, machine: Mapping[str, str], name: str, piece: str) -> None:
        if all(share.machine != machine for share in self.shares):
            self.shares.append(Share(machine, {}))
        share = next(share for share in self.shares if share.machine == machine)
        share.pieces.setdefault(name, []).append(piece)

    @property
    def status(self) -> str:
        if self.counterexample:
            return DISPROVED
        return PROVED if all(claim.is_complete for claim in self.claims.values()) else INCOMPLETE

    @property
    def digest(self) -> str:
        return digest_of_group(claim.tally.digest for claim in self.claims.values())

    def to_json(self, with_pieces: bool = True) -> dict[str, Any]:
        found = {"counterexample": self.counterexample._asdict()} if self.counterexample else {}
        return {
            **CERTIFICATE.heading(),
            "status": self.status,
            **found,
            "digest": self.digest,
            "backends": list(self.backends),
            "machine": dict(self.machine),
            **({"workers": list(map(_share_json, self.shares))} if self.shares else {}),
            "operations": [
                {"name": name, "method": claim.method, **asdict(claim.tally)}
                | ({"pieces": _pieces(claim)} if with_pieces else {})
                for name, claim in self.claims.items()
            ],
        }


def _pieces(claim: Claim) -> dict[str, str]:
    """A line each: the three counts and the digest, or nothing yet."""
    tallies = {piece: asdict(tally).values() for piece, tally in claim.done.items()}
    return {piece: " ".join(map(str, tallies.get(piece, ()))) for piece in claim.pieces}


def _share_json(share: Share) -> dict[str, Any]:
    pieces = {name: " ".join(pieces) for name, pieces in share.pieces.items()}
    return {"machine": dict(share.machine), "pieces": pieces}


def write_certificate(certificate: Certificate, path: PathLike) -> None:
    write_atomically(path, f"{json.dumps(certificate.to_json(), indent=2)}\n".encode())


def read_certificate(path: PathLike) -> Certificate:
    return CERTIFICATE.read(path, _certificate)


def _certificate(fields: Fields) -> Certificate:
    machine, backends = fields.take("machine", dict), fields.take("backends", list)
    claims = {claim.take("name", str): _claim(claim) for claim in fields.each("operations")}
    if not (claims and backends and all(type(x) is str for x in (*backends, *machine.values()))):
        raise DamageError("it needs operations, and names for its backends and machine")
    certificate = Certificate(backends, machine, claims)
    if "workers" in fields:
        certificate.shares = [_share(share, claims) for share in fields.each("workers")]
    if "counterexample" in fields:
        found = Fields(fields.take("counterexample", dict), "counterexample")
        certificate.counterexample = Counterexample(
            *(found.take(name, str) for name in Counterexample._fields)
        )
        found.finish()
    if fields.take("status", str).strip().lower() != certificate.status:
        raise fields.damage("status", f"contradicts the rest, which says {certificate.status}")
    if fields.hex("digest", 64) != certificate.digest:
        raise fields.damage("digest", "is not that of the operations")
    fields.finish()
    return certificate


def _share(fields: Fields, claims: Mapping[str, Claim]) -> Share:
    machine, lines = fields.take("machine", dict), fields.take("pieces", dict)
    if not all(type(text) is str for text in (*machine.values(), *lines.values())):
        raise DamageError("its workers' machines and pieces must be strings")
    pieces = {name: line.split() for name, line in lines.items()}
    if not all(name in claims and {*pieces[name]} <= {*claims[name].done} for name in pieces):
        raise fields.damage("pieces", "are not among those that were done")
    return Share(machine, pieces)


def _claim(fields: Fields) -> Claim:
    lines = fields.take("pieces", dict)
    done = {piece: _tally(piece, line) for piece, line in lines.items() if line != ""}
    claim = Claim(fields.take("method", str), list(lines), done)
    counts = [fields.count(name, 0) for name in ("cases", "by_reference", "close_calls")]
    if not lines or Tally(*counts, digest=fields.hex("digest", 64)) != claim.tally:
        raise fields.damage("pieces", "do not add up to the operation's counts and digest")
    return claim


def _tally(piece: str, line: Any) -> Tally:
    try:
        cases, by_reference, close_calls, digest = line.split()
        return Tally(
            int(cases), int(by_reference), int(close_calls), digest=bytes.fromhex(digest).hex()
        )
    except (AttributeError, ValueError):
        raise DamageError(f"piece {piece[:20]} must be three counts and a digest") from None
