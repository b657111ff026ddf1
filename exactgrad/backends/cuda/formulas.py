"""A traced formula's instructions as a CUDA C function, one statement each."""

from functools import lru_cache

from exactgrad.backends.program import Instruction, Program

_TYPES = {"f32": "float", "f64": "double", "i64": "i64", "bool": "bool"}
_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*"}
_EXPRESSIONS = {
    "input": "in[{detail}]",
    **{op: f"{{0}} {sign} {{1}}" for op, sign in _ARITHMETIC.items()},
    "div": "{0} / {1}",
    "neg": "-{0}",
    "abs": "fabs{suffix}({0})",
    "sqrt": "sqrt{suffix}({0})",
    # Unfused, so that any fma in the compiled code is a fault.
    "mul_add": "{0} * {1} + {2}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "not": "!{0}",
    "select": "opaque({0}) ? {1} : {2}",
    "shift_left": "(i64)((u64){0} << {detail})",
    "shift_right": "(i64)((u64){0} >> {detail})",
    "widen": "(double){0}",
    "narrow": "(float){0}",
    "to_bits": "__double_as_longlong({0})",
    "from_bits": "__longlong_as_double({0})",
}
_CONSTANTS = {
    "f32": "__uint_as_float({:#x}u)",
    "f64": "__longlong_as_double((i64){:#x}ull)",
    "i64": "(i64){:#x}ull",
}


@lru_cache(maxsize=4096)
def definition_of(program: Program) -> str:
    """`formula(in, out)`, which returns whether a result is in doubt."""
    steps = list(enumerate(program.instructions))
    tables = [
        f"__device__ const u64 table{at}[] = {{{', '.join(f'{x:#x}ull' for x in step.detail)}}};"
        for at, step in steps
        if step.op == "lookup"
    ]
    return "\n".join(
        [
            f"constexpr int ARITY = {program.arity}, RESULTS = {len(program.results)};",
            *tables,
            "__device__ __forceinline__ bool formula(const float* in, float* out) {",
            *(
                f"  const {_TYPES[step.kind]} v{at} = {_expression(at, step)};"
                for at, step in steps
            ),
            *(f"  out[{number}] = v{at};" for number, at in enumerate(program.results)),
            f"  return {'false' if program.doubt is None else f'v{program.doubt}'};",
            "}",
        ]
    )


def _expression(at: int, step: Instruction) -> str:
    operands = [f"v{position}" for position in step.operands]
    if step.op == "constant":
        return _CONSTANTS[step.kind].format(step.detail % 2**64)
    if step.op == "lookup":
        return f"__longlong_as_double((i64)table{at}[{operands[0]} & {len(step.detail) - 1}])"
    if step.kind == "i64" and step.op in _ARITHMETIC:  # only unsigned integers may wrap
        return f"(i64)((u64){operands[0]} {_ARITHMETIC[step.op]} (u64){operands[1]})"
    suffix = "f" if step.kind == "f32" else ""
    return _EXPRESSIONS[step.op].format(*operands, detail=step.detail, suffix=suffix)
