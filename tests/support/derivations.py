"""The lines of a lesson's derivation, evaluated from the source that is shown.

A ∂ is a central difference of the forward formulas with 100 digits, so it trusts no rule.
"""

import ast
from itertools import product

import numpy as np

from exactgrad.teach.lessons.evaluation import Evaluation, evaluations, exactly, given_values, mp
from exactgrad.teach.lessons.example import forward, output_gradient
from exactgrad.teach.lessons.notation import sides, subscripts

STEP, TOLERANCE = mp.mpf(10) ** -30, mp.mpf(10) ** -45
ON_MATRICES = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.MatMult: np.matmul,
}


def false_lines(lesson):
    """The numbers of the lines whose sides differ at some indices of the example."""
    g = output_gradient(lesson, forward(lesson)[1])
    arrays = {**given_values(lesson), "g": exactly(g)}
    items = [Calculus(x.equations, x.arrays, x.lengths) for x, _ in evaluations(lesson, arrays)]
    return [n for n, line in lesson.lines.items() if not all(x.holds(line) for x in items)]


def names_in(node):
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


class Calculus(Evaluation):
    def __init__(self, equations, arrays, lengths):
        super().__init__(equations, arrays, dict(lengths))
        self.given_lengths, self.moved = dict(lengths), {}
        self.defined = {equation.name: equation for equation in equations}

    def holds(self, line):
        parts = [node for side in sides(line) for node in ast.walk(side)]
        if any(isinstance(node, ast.MatMult | ast.Attribute) for node in parts):
            first, *others = map(self.matrix, sides(line))
            return all(x.shape == first.shape and abs(x - first).max() < TOLERANCE for x in others)
        ranges = self.ranges(parts)
        self.lengths |= ranges
        assert all(ranges.values()), f"{line} speaks of no element"
        free = sorted(set().union(*(self.free(side, ranges) for side in sides(line))))
        for indices in product(*(range(ranges[index]) for index in free)):
            at = dict(zip(free, indices, strict=True))
            first, *others = (self.value(side, at) for side in sides(line))
            if not all(abs(x - first) < TOLERANCE for x in others):
                return False
        return True

    def free(self, node, indices):
        match node:
            case ast.Call(ast.Name("sum" | "max" | "argmax"), [ast.Name(bound), term]):
                return self.free(term, indices) - {bound}
            case ast.Name(name):
                return {name} & set(indices)
        return set().union(*(self.free(child, indices) for child in ast.iter_child_nodes(node)))

    def ranges(self, parts):
        """Each index runs as far as all the axes that it subscripts allow."""
        ranges = {}
        for node in (part for part in parts if isinstance(part, ast.Subscript)):
            for key, length in zip(subscripts(node.slice), self.shape(node.value.id), strict=True):
                names = names_in(key)
                if length and len(names) == 1 and not names & {*self.arrays, *self.defined}:
                    (index,) = names
                    count = sum(self.value(key, {index: i}) < length for i in range(length))
                    ranges[index] = min(count, ranges.get(index, count))
        return ranges

    def shape(self, name):
        twin = "g" if name == "y" else name if name in self.arrays else name.removeprefix("d")
        if twin in self.arrays:
            return self.arrays[twin].shape
        return tuple(self.given_lengths.get(ast.unparse(i)) for i in self.defined[name].indices)

    def element(self, name, at):
        if (name, at) in self.known:
            return self.known[name, at]
        if name == "L":
            g = self.arrays["g"]
            self.known[name, at] = mp.fsum(g[i] * self.element("y", i) for i in np.ndindex(g.shape))
        if name in self.arrays:
            assert min(at, default=0) >= 0, f"{name}{list(at)} does not exist"
        # The lesson's equations keep their own ranges, whatever a line does with the same letters.
        lengths, self.lengths = self.lengths, self.given_lengths
        value = super().element(name, at)
        self.lengths = lengths
        return value

    def value(self, node, at):
        match node:
            case ast.Call(ast.Name("d"), [of, ast.Name(name)]):
                return self.derivative(of, at, name, ())
            case ast.Call(ast.Name("d"), [of, ast.Subscript(ast.Name(name), key)]):
                place = tuple(int(self.value(index, at)) for index in subscripts(key))
                return self.derivative(of, at, name, place)
        return super().value(node, at)

    def derivative(self, of, at, name, place):
        values = []
        for step in (STEP, -STEP):
            if (name, place, step) not in self.moved:
                moved = Calculus(self.equations, self.arrays, self.given_lengths)
                moved.known[name, place] = self.element(name, place) + step
                self.moved[name, place, step] = moved
            moved = self.moved[name, place, step]
            moved.lengths = self.lengths
            values.append(moved.value(of, at))
        return (values[0] - values[1]) / (2 * STEP)

    def matrix(self, node):
        match node:
            case ast.Name(name) if shape := self.shape(name):
                elements = [self.element(name, at) for at in np.ndindex(shape)]
                return np.array(elements, object).reshape(shape[0], -1)
            case ast.Attribute(inner, "T"):
                return self.matrix(inner).T
            case ast.Call(ast.Name("diag"), [inner]):
                return np.diagflat(self.matrix(inner))
            case ast.BinOp(left, op, right):
                return ON_MATRICES[type(op)](self.matrix(left), self.matrix(right))
        return np.array([[self.value(node, {})]], object)
