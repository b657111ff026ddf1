"""The record of a proof: what was asked, where it ran, and how far it has come."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from exactgrad.goldens.chain import digest_of_group
from exactgrad.io.documents import DamageError, Fields, Format
from exactgrad.io.files import PathLike, write_atomically
from exactgrad.prove.keys import Key
from exactgrad.prove.proof import Counterexample, Result

CERTIFICATE = Format("certificate", version=2)
PROVED, DISPROVED, INCOMPLETE = "proved", "disproved", "incomplete"
# The solver proves the reference itself, which any other proof compares with.
BY_SOLVER = ["reference"]


class Claim(NamedTuple):
    """One operation's part."""

    method: str
    pieces: Sequence[str]
    done: dict[str, Result]
    key: Key  # empty in a certificate of version 1

    @property
    def is_complete(self) -> bool:
        return len(self.done) == len(self.pieces)

    @property
    def total(self) -> Result:
        return Result.of([self.done[piece] for piece in self.pieces if piece in self.done])


class WorkerPieces(NamedTuple):
    """The pieces of each operation that one kind of machine checked, in a cluster or earlier."""

    machine: Mapping[str, str]
    pieces: dict[str, list[str]]


@dataclass
class Certificate:
    backends: Sequence[str]
    machine: Mapping[str, str]
    claims: Mapping[str, Claim]
    counterexample: Counterexample | None = field(default=None)
    # The other pieces are `machine`'s own.
    workers: list[WorkerPieces] = field(default_factory=list)

    def note_worker(self, machine: Mapping[str, str], name: str, piece: str) -> None:
        if all(worker.machine != machine for worker in self.workers):
            self.workers.append(WorkerPieces(machine, {}))
        worker = next(worker for worker in self.workers if worker.machine == machine)
        worker.pieces.setdefault(name, []).append(piece)

    def machine_of(self, name: str, piece: str) -> Mapping[str, str]:
        others = (it.machine for it in self.workers if piece in it.pieces.get(name, ()))
        return next(others, self.machine)

    @property
    def is_by_solver(self) -> bool:
        return list(self.backends) == BY_SOLVER

    @property
    def status(self) -> str:
        if self.counterexample:
            return DISPROVED
        return PROVED if all(claim.is_complete for claim in self.claims.values()) else INCOMPLETE

    @property
    def digest(self) -> str:
        return digest_of_group(claim.total.digest for claim in self.claims.values())

    def to_json(self, with_pieces: bool = True) -> dict[str, Any]:
        found = {"counterexample": self.counterexample._asdict()} if self.counterexample else {}
        has_keys = any(claim.key for claim in self.claims.values())
        return {
            **(CERTIFICATE if has_keys else CERTIFICATE._replace(version=1)).heading(),
            "status": self.status,
            **found,
            "digest": self.digest,
            "backends": list(self.backends),
            "machine": dict(self.machine),
            **({"workers": list(map(_worker_json, self.workers))} if self.workers else {}),
            "operations": [
                {"name": name, "method": claim.method}
                | ({"key": claim.key} if claim.key else {})
                | asdict(claim.total)
                | ({"pieces": _pieces(claim)} if with_pieces else {})
                for name, claim in self.claims.items()
            ],
        }


def _pieces(claim: Claim) -> dict[str, str]:
    """A line each: the three counts and the digest, or nothing yet."""
    results = {piece: asdict(result).values() for piece, result in claim.done.items()}
    return {piece: " ".join(map(str, results.get(piece, ()))) for piece in claim.pieces}


def _worker_json(worker: WorkerPieces) -> dict[str, Any]:
    pieces = {name: " ".join(pieces) for name, pieces in worker.pieces.items()}
    return {"machine": dict(worker.machine), "pieces": pieces}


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
        certificate.workers = [_worker(worker, claims) for worker in fields.each("workers")]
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


def _worker(fields: Fields, claims: Mapping[str, Claim]) -> WorkerPieces:
    machine, lines = fields.take("machine", dict), fields.take("pieces", dict)
    if not all(type(text) is str for text in (*machine.values(), *lines.values())):
        raise DamageError("its workers' machines and pieces must be strings")
    pieces = {name: line.split() for name, line in lines.items()}
    if not all(name in claims and {*pieces[name]} <= {*claims[name].done} for name in pieces):
        raise fields.damage("pieces", "are not among those that were done")
    return WorkerPieces(machine, pieces)


def _claim(fields: Fields) -> Claim:
    lines = fields.take("pieces", dict)
    done = {piece: _result(piece, line) for piece, line in lines.items() if line != ""}
    claim = Claim(fields.take("method", str), list(lines), done, fields.take("key", dict, {}))
    if not all(type(digest) is str for digest in claim.key.values()):
        raise fields.damage("key", "must have a digest for each part")
    counts = [fields.count(name, 0) for name in ("cases", "by_reference", "close_calls")]
    if not lines or Result(*counts, digest=fields.hex("digest", 64)) != claim.total:
        raise fields.damage("pieces", "do not add up to the operation's counts and digest")
    return claim


def _result(piece: str, line: Any) -> Result:
    try:
        cases, by_reference, close_calls, digest = line.split()
        return Result(
            int(cases), int(by_reference), int(close_calls), digest=bytes.fromhex(digest).hex()
        )
    except (AttributeError, ValueError):
        raise DamageError(f"piece {piece[:20]} must be three counts and a digest") from None
