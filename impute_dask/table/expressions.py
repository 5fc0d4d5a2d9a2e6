"""Arithmetic on columns, as in `weight / (height / 100) ** 2`.

An expression is parsed into a small tree and computed on arrays. It is never evaluated as code.
"""

import ast
import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from itertools import pairwise
from keyword import iskeyword
from typing import NamedTuple, TypeAlias

import numpy as np

MAX_LENGTH = 20_000
MAX_DEPTH = 300

_OPERATORS: dict[type, Callable[..., np.ndarray]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
}
_FUNCTIONS: dict[str, np.ufunc] = {
    "abs": np.abs,
    "sqrt": np.sqrt,
    "log": np.log,
    "exp": np.exp,
    "min": np.minimum,
    "max": np.maximum,
}
_SIGNS = {ast.Eq: "==", ast.LtE: "<=", ast.Lt: "<", ast.GtE: "<=", ast.Gt: "<"}
_QUOTED = re.compile(r"`((?:[^`]|``)*)`")
_ALLOWED = (
    f"Use column names, numbers, + - * / ** and {', '.join(_FUNCTIONS)}. Put a name that has "
    "spaces or signs in `backticks`"
)


class Call(NamedTuple):
    function: Callable[..., np.ndarray]
    arguments: tuple["Expression", ...]


Expression: TypeAlias = str | float | Call
"""A column's name, a number, or a function of other expressions."""


class Comparison(NamedTuple):
    """`difference` is compared with zero by `sign`, which is ==, <= or <."""

    difference: Expression
    sign: str


def parse_expression(text: str) -> Expression:
    """Raises ValueError with the cause and the remedy."""
    tree, names = _syntax_tree(text)
    return _expression(tree, names)


@lru_cache(maxsize=4096)
def parse_comparisons(text: str) -> tuple[Comparison, ...]:
    """Those of a rule such as `net + tax == gross` or `low <= price <= high`."""
    tree, names = _syntax_tree(text)
    if not isinstance(tree, ast.Compare) or any(type(op) not in _SIGNS for op in tree.ops):
        raise ValueError(f"{text!r} must compare two sides with ==, <=, <, >= or >")
    sides = [_expression(side, names) for side in (tree.left, *tree.comparators)]
    return tuple(
        Comparison(
            Call(np.subtract, pair[::-1] if isinstance(op, ast.Gt | ast.GtE) else pair),
            _SIGNS[type(op)],
        )
        for op, pair in zip(tree.ops, pairwise(sides), strict=True)
    )


def columns_of(expression: Expression) -> Iterator[str]:
    if isinstance(expression, str):
        yield expression
    elif isinstance(expression, Call):
        for argument in expression.arguments:
            yield from columns_of(argument)


def evaluate(expression: Expression, columns: Mapping[str, np.ndarray]) -> np.ndarray:
    if isinstance(expression, Call):
        return expression.function(*(evaluate(a, columns) for a in expression.arguments))
    return columns[expression] if isinstance(expression, str) else np.asarray(expression)


def quote(name: str) -> str:
    """A column's name as an expression."""
    is_plain = name.isascii() and name.isidentifier() and not iskeyword(name)
    return name if is_plain else f"`{name.replace('`', '``')}`"


def _syntax_tree(text: str) -> tuple[ast.expr, dict[str, str]]:
    """Python's own parser, with a placeholder for each quoted name."""
    names: dict[str, str] = {}

    def placeholder(match: re.Match[str]) -> str:
        names[word := f"_quoted_{len(names)}_"] = match[1].replace("``", "`")
        return word

    if len(text) > MAX_LENGTH:
        raise ValueError(f"it has over {MAX_LENGTH:,} characters. Split it")
    try:
        return ast.parse(" ".join(_QUOTED.sub(placeholder, text).split()), mode="eval").body, names
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        hint = "Write == for equality" if re.search("[^<>=!]=[^=]", text) else _ALLOWED
        raise ValueError(f"cannot read {text!r}. {hint}") from None


def _expression(node: ast.expr, names: Mapping[str, str], depth: int = 0) -> Expression:
    def call(function: Callable[..., np.ndarray], *arguments: ast.expr) -> Call:
        return Call(function, tuple(_expression(a, names, depth + 1) for a in arguments))

    if depth > MAX_DEPTH:
        raise ValueError(f"it nests more than {MAX_DEPTH} operations. Split it")
    match node:
        case ast.Name(name):
            return names.get(name, name)
        case ast.Constant(int() | float() as number) if abs(number) < 1e308:
            return float(number)
        case ast.Attribute() if not names and re.fullmatch(r"[\w.]+", ast.unparse(node)):
            return ast.unparse(node)  # a name with dots, as R writes them
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return call(_OPERATORS[type(op)], operand)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return call(_OPERATORS[type(op)], left, right)
        case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
            if len(arguments) == _FUNCTIONS[name].nin:
                return call(_FUNCTIONS[name], *arguments)
        case ast.BinOp(op=ast.BitXor()):
            raise ValueError("write ** for a power, not ^")
    raise ValueError(f"{ast.unparse(node)!r} is not allowed here. {_ALLOWED}")
