"""The index notation in which a lesson's formulas are written once, to be shown and evaluated.

It is a small part of Python's syntax. `y[i] = sum(j, w[i, j] * x[j])` defines y for every i.
`sum`, `max` and `argmax` bind an index, which runs along the axis that it subscripts. `[i == j]`
is 1 if the condition holds and 0 if not, and `a if condition else b` chooses between cases.

A line of a derivation is a chain `a = b = c` that holds for all its indices. There `d(u, v)` is
∂u/∂v and L is the loss; with `@`, `.T` or `diag`, names are whole matrices and vectors are columns.

One walk typesets a formula as terminal text and as MathML, so both have the same brackets.
"""

import ast
from collections.abc import Iterable, Iterator
from functools import cache
from html import escape
from typing import NamedTuple

BINDERS = ("sum", "max", "argmax")

_CASES, _LOGIC, _COMPARISON, _SUM, _BINDER, _PRODUCT, _POWER, _ATOM = range(8)
_GREEK = {"pi": "π", "sigma": "σ", "mu": "μ", "theta": "θ", "Phi": "Φ", "phi": "φ"}
_SIGNS: dict[type, str] = {
    ast.Add: "+",
    ast.Sub: "−",
    ast.And: "and",
    ast.Or: "or",
    ast.Eq: "=",
    ast.NotEq: "≠",
    ast.Lt: "<",
    ast.LtE: "≤",
    ast.Gt: ">",
    ast.GtE: "≥",
}


class Equation(NamedTuple):
    name: str
    indices: list[ast.expr]
    left: ast.expr
    right: ast.expr


@cache
def parse(source: str) -> Equation:
    match ast.parse(source).body:
        case [ast.Assign([ast.Name(name) as left], right)]:
            return Equation(name, [], left, right)
        case [ast.Assign([ast.Subscript(ast.Name(name), key) as left], right)]:
            return Equation(name, subscripts(key), left, right)
    raise SyntaxError(f"{source!r} is not an equation")


@cache
def sides(line: str) -> list[ast.expr]:
    return [ast.parse(side, mode="eval").body for side in line.split(" = ")]


def subscripts(key: ast.expr) -> list[ast.expr]:
    return key.elts if isinstance(key, ast.Tuple) else [key]


def nodes(equations: Iterable[Equation]) -> Iterator[ast.AST]:
    for equation in equations:
        yield from ast.walk(equation.left)
        yield from ast.walk(equation.right)


def elements(equations: Iterable[Equation]) -> Iterator[tuple[str, list[ast.expr]]]:
    """Each subscripted name, with its subscripts."""
    for node in nodes(equations):
        if isinstance(node, ast.Subscript):
            yield ast.unparse(node.value), subscripts(node.slice)


class _Typeset(NamedTuple):
    text: str
    markup: str  # one element
    binding: int = _ATOM


_PARTIAL = _Typeset("∂", '<mi mathvariant="normal">∂</mi>')
_BESIDE = _Typeset(" ", '<mspace width="0.17em"></mspace>')


def as_text(source: str) -> str:
    return _equation(source).text


def as_mathml(source: str) -> str:
    text, markup, _ = _equation(source)
    return f'<math display="block" alttext="{escape(text)}">{markup}</math>'


def sides_as_text(line: str) -> list[str]:
    return [_set(side).text for side in sides(line)]


def line_as_mathml(line: str) -> str:
    """An element for each side, so that a narrow screen can break the line before a sign."""
    first, *others = map(_set, sides(line))
    equals = _Typeset("= ", '<mo form="infix">=</mo>')
    return " ".join(
        f'<math displaystyle="true" alttext="{escape(text)}">{markup}</math>'
        for text, markup, _ in (first, *(_row(_CASES, equals, side) for side in others))
    )


def _equation(source: str) -> _Typeset:
    equation = parse(source)
    return _row(_CASES, _set(equation.left), _sign("="), _set(equation.right))


def _sign(sign: str) -> _Typeset:
    return _Typeset(f" {sign} ", f"<mo>{escape(sign)}</mo>")


def _row(binding: int, *parts: _Typeset) -> _Typeset:
    markup = "".join(part.markup for part in parts)
    return _Typeset("".join(part.text for part in parts), f"<mrow>{markup}</mrow>", binding)


def _fenced(inner: _Typeset, fences: str = "()") -> _Typeset:
    is_tall = any(tag in inner.markup for tag in ("<mfrac", "<munder", "<mtable"))
    tag = "<mo>" if is_tall else '<mo stretchy="false">'
    left, right = (_Typeset(fence, f"{tag}{fence}</mo>") for fence in fences)
    return _row(_ATOM, left, inner, right)


def _at_least(binding: int, node: ast.expr) -> _Typeset:
    part = _set(node)
    return part if part.binding >= binding else _fenced(part)


def _listed(items: list[ast.expr]) -> _Typeset:
    comma = _Typeset(", ", "<mo>,</mo>")
    return _row(_ATOM, *[part for item in items for part in (comma, _set(item))][1:])


def _set(node: ast.expr) -> _Typeset:
    match node:
        case ast.Constant(number):
            return _Typeset(repr(number), f"<mn>{number!r}</mn>")
        case ast.Name(name):
            return _Typeset(_GREEK.get(name, name), f"<mi>{_GREEK.get(name, name)}</mi>")
        case ast.Subscript(array, key):
            base, at = _set(array), _listed(subscripts(key))
            text = at.text.replace(" ", "").replace("2·", "2")
            markup = at.markup.replace("<mn>2</mn><mo>·</mo>", "<mn>2</mn>")
            return _Typeset(f"{base.text}[{text}]", f"<msub>{base.markup}{markup}</msub>")
        case ast.Attribute(matrix, "T"):
            base = _at_least(_ATOM, matrix)
            return _Typeset(f"{base.text}ᵀ", f"<msup>{base.markup}<mtext>T</mtext></msup>", _POWER)
        case ast.Call(ast.Name("d"), [of, by]):
            above, below = (_row(_ATOM, _PARTIAL, _at_least(_ATOM, x)) for x in (of, by))
            markup = f"<mfrac>{above.markup}{below.markup}</mfrac>"
            return _Typeset(f"{above.text}/{below.text}", markup, _PRODUCT)
        case ast.List([condition]):
            return _fenced(_set(condition), "[]")
        case ast.UnaryOp(ast.USub(), operand):
            negated = _at_least(_BINDER, operand)
            return _row(min(negated.binding, _PRODUCT), _Typeset("−", "<mo>−</mo>"), negated)
        case ast.BinOp(left, op, right):
            return _arithmetic(left, op, right)
        case ast.Compare(first, relations, others):
            links = zip(relations, others, strict=True)
            rest = (part for r, side in links for part in (_sign(_SIGNS[type(r)]), _set(side)))
            return _row(_COMPARISON, _set(first), *rest)
        case ast.BoolOp(word, [left, right]):
            sides = _at_least(_COMPARISON, left), _at_least(_COMPARISON, right)
            sign = _SIGNS[type(word)]
            between = _Typeset(f" {sign} ", f"<mtext>&#160;{sign}&#160;</mtext>")
            return _row(_LOGIC, sides[0], between, sides[1])
        case ast.IfExp():
            return _cases(node)
        case ast.Call(ast.Name(function), arguments):
            return _call(function, arguments)
    raise SyntaxError(f"{ast.unparse(node)!r} is not in the notation")


def _arithmetic(left: ast.expr, op: ast.operator, right: ast.expr) -> _Typeset:
    if isinstance(op, ast.Pow):
        base, power = _at_least(_ATOM, left), _at_least(_ATOM, right).text
        text = base.text + ("²" if power == "2" else f"^{power}")
        return _Typeset(text, f"<msup>{base.markup}{_set(right).markup}</msup>", _POWER)
    if isinstance(op, ast.Div):
        text = f"{_at_least(_PRODUCT, left).text} / {_at_least(_POWER, right).text}"
        return _Typeset(text, f"<mfrac>{_set(left).markup}{_set(right).markup}</mfrac>", _PRODUCT)
    if isinstance(op, ast.Mult | ast.MatMult):
        sign = _sign("·") if isinstance(op, ast.Mult) else _BESIDE
        factor = _at_least(_BINDER, right)  # a Σ reaches to the end of its product
        if sign is _BESIDE:
            factor = _at_least(_POWER, right)
        return _row(min(factor.binding, _PRODUCT), _at_least(_PRODUCT, left), sign, factor)
    return _row(_SUM, _at_least(_SUM, left), _sign(_SIGNS[type(op)]), _at_least(_BINDER, right))


def _cases(node: ast.expr) -> _Typeset:
    cases = []
    while isinstance(node, ast.IfExp):
        cases.append(
            (_set(node.body), _row(0, _Typeset(" if ", "<mtext>if&#160;</mtext>"), _set(node.test)))
        )
        node = node.orelse
    cases.append((_set(node), _Typeset("", "<mtext>otherwise</mtext>")))
    text = ", else ".join(value.text + when.text for value, when in cases)
    rows = "".join(f"<mtr><mtd>{a.markup}</mtd><mtd>{b.markup}</mtd></mtr>" for a, b in cases)
    return _Typeset(text, f"<mrow><mo>{{</mo><mtable>{rows}</mtable></mrow>", _CASES)


def _call(function: str, arguments: list[ast.expr]) -> _Typeset:
    if function in BINDERS:
        text, markup = (
            ("Σ", "<mo>∑</mo>") if function == "sum" else (function, f"<mo>{function}</mo>")
        )
        index = _set(arguments[0])
        binder = _Typeset(f"{text}_{index.text} ", f"<munder>{markup}{index.markup}</munder>")
        return _row(_BINDER, binder, _at_least(_BINDER, arguments[1]))
    inner = _listed(arguments)
    if function == "sqrt":
        return _Typeset(f"sqrt({inner.text})", f"<msqrt>{inner.markup}</msqrt>")
    return _row(_ATOM, _Typeset(function, f"<mi>{function}</mi>"), _fenced(inner))
