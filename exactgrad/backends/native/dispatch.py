"""The compiled side of the thread pool: sharing out a job's tasks, under IEEE's default state.

The caller takes seat 0 and the workers the other seats. Each starts on its own share of the tasks,
which keeps its data in its own cache, and then helps with the rest. So a job never waits for a
worker to wake. A caller that finds the pool taken does all of its tasks itself.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from exactgrad.backends.native.ir import I32, I64, POINTER, Function, Integer, Value
from exactgrad.backends.native.target import target
from exactgrad.backends.threads import MAX_THREADS

WORD = 8
_LINE = 16  # words; a word that threads contend for has a cache line to itself


class Pool(IntEnum):
    """The words of the memory that the threads share."""

    TICKET = 0  # odd while a job is on offer
    PLAN = 1
    ARRAYS = 2
    YIELD = 3  # the address of the system's call that gives way to another thread
    CALLER = 4  # the address of `caller`
    TAKEN = _LINE
    INSIDE = 2 * _LINE  # workers that may be reading the job
    CLAIMED = 3 * _LINE  # for each seat, how many of its tasks have been begun
    SIZE = (3 + MAX_THREADS) * _LINE


class Header(IntEnum):
    """The first words of a plan."""

    KERNEL = 0
    TASKS = 1
    SEATS = 2
    SIZE = 3


_SPINS_BEFORE_YIELDING = 256
# With a system call in each, about a millisecond: longer than Python takes between two kernels.
_SPINS_BEFORE_SLEEPING = 4096
_DEFAULT_MXCSR = 0x1F80


def caller() -> Function:
    """run(pool, plan, the address of a tuple of arrays)."""
    f = Function(POINTER, POINTER, POINTER)
    pool, plan, arrays = f.parameters
    seats, has_pool = _word(plan, Header.SEATS).load(), f.variable(0)
    with f.when(seats > 1):
        has_pool.set(atomic("xchg", _word(pool, Pool.TAKEN), 1) ^ 1)
    with _default_float_state(f):
        for alone in f.branches(has_pool.equals(0)):
            if alone:
                with f.loop(0, _word(plan, Header.TASKS).load()) as task:
                    _run_task(plan, arrays, 0, task)
            else:
                _offer_and_work(pool, plan, arrays, seats)
    return f


def _offer_and_work(pool: Value, plan: Value, arrays: Value, seats: Value) -> None:
    f = pool.function
    spins = f.variable(0)
    _word(pool, Pool.PLAN).store(plan)
    _word(pool, Pool.ARRAYS).store(arrays)
    with f.loop(0, seats) as seat:
        _claimed(pool, seat).store(0)
    atomic("add", _word(pool, Pool.TICKET), 1)
    _work(pool, f.lift(0))
    atomic("add", _word(pool, Pool.TICKET), 1)
    with f.repeat(lambda: _atomic_load(_word(pool, Pool.INSIDE)) > 0):
        _relax(pool, spins)
        spins.add(1)
    atomic("xchg", _word(pool, Pool.TAKEN), 0)


def worker() -> Function:
    """serve(pool, seat), which returns when no job has had a place for it for a while."""
    f = Function(POINTER, I64)
    pool, seat = f.parameters
    ticket, inside = _word(pool, Pool.TICKET), _word(pool, Pool.INSIDE)
    seen, idle = f.variable(0), f.variable(0)
    with _default_float_state(f), f.repeat(lambda: idle < _SPINS_BEFORE_SLEEPING):
        offered = _atomic_load(ticket)
        with f.when((offered & 1).equals(1) & ~offered.equals(seen)):
            seen.set(offered)
            atomic("add", inside, 1)
            # The caller cannot leave now, but it may have withdrawn the job just before.
            with f.when(_atomic_load(ticket).equals(offered)):
                plan = _word(pool, Pool.PLAN).load(POINTER)
                with f.when(seat < _word(plan, Header.SEATS).load()):
                    _work(pool, seat)
                    idle.set(0)
            atomic("sub", inside, 1)
        _relax(pool, idle)
        idle.add(1)
    return f


def _work(pool: Value, seat: Value) -> None:
    f = pool.function
    plan, arrays = (_word(pool, word).load(POINTER) for word in (Pool.PLAN, Pool.ARRAYS))
    tasks, seats = (_word(plan, word).load() for word in (Header.TASKS, Header.SEATS))
    with f.loop(seat, seat + seats) as turn:
        share = turn % seats
        first, stop = share * tasks // seats, (share + 1) * tasks // seats
        task = f.variable(0)

        def claim() -> Value:
            task.set(first + atomic("add", _claimed(pool, share), 1))
            return task < stop

        with f.repeat(claim):
            _run_task(plan, arrays, seat, task)


def _run_task(plan: Value, arrays: Value, seat: Integer, task: Value) -> None:
    kernel = _word(plan, Header.KERNEL).load(POINTER)
    plan.function.call(kernel, _word(plan, Header.SIZE), arrays, seat, task)


def _word(base: Value, index: int) -> Value:
    return base + index * WORD


def _claimed(pool: Value, seat: Value) -> Value:
    return _word(pool, Pool.CLAIMED) + seat * (_LINE * WORD)


def atomic(op: str, address: Value, operand: int) -> Value:
    return address.function.emit(I64, f"atomicrmw {op} {address}, i64 {operand} seq_cst")


def _atomic_load(address: Value) -> Value:
    return address.function.emit(I64, f"load atomic i64, {address} seq_cst, align {WORD}")


def _relax(pool: Value, spins: Value) -> None:
    f = pool.function
    for briefly in f.branches(spins < _SPINS_BEFORE_YIELDING):
        if not briefly:
            f.call(_word(pool, Pool.YIELD).load(POINTER))
        elif target().name == "neon":
            f.call("aarch64.isb", f.lift(15, I32))
        else:
            f.call("x86.sse2.pause")


@contextmanager
def _default_float_state(f: Function) -> Iterator[None]:
    """No flushing and rounding to nearest even, whatever the thread had; then that again."""
    if target().name == "neon":
        saved = f.call("aarch64.get.fpcr", returns=I64)
        f.call("aarch64.set.fpcr", 0)
        yield
        f.call("aarch64.set.fpcr", saved)
    else:
        saved, default = f.array(I32, 1), f.array(I32, 1)
        default.store(f.lift(_DEFAULT_MXCSR, I32))
        f.call("x86.sse.stmxcsr", saved)
        f.call("x86.sse.ldmxcsr", default)
        yield
        f.call("x86.sse.ldmxcsr", saved)
