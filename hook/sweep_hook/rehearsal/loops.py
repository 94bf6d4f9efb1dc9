"""Reads the loops and the conditions of a running function from its source, and their numbers from its frame."""

from __future__ import annotations

import ast
import contextlib
import functools
import linecache
import textwrap
from types import CodeType, FrameType
from typing import Any, Iterator, NamedTuple

# Evaluating these has no effect on the script.
_HARMLESS_NODES = (ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call)
_HARMLESS_FUNCTIONS = ("len", "int", "min", "max", "range")
_PROGRESS_BARS = ("tqdm", "track")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_VALUE = "_sweep_value"


class Loop(NamedTuple):
    """A `for` over a range."""

    first_line: int
    last_line: int
    counter: ast.expr
    arguments: list[ast.expr]
    next_line: int | None  # That of the statement after it, if there is one.


class Condition(NamedTuple):
    """A comparison or a remainder in the test of an `if` or a `while`."""

    lines: range  # Those of the whole test.
    expression: ast.expr
    operands: list[ast.expr]  # Its names and attributes, of which one may be a counter.


class Source(NamedTuple):
    loops: list[Loop]  # The outermost comes first.
    conditions: list[Condition]


@functools.lru_cache(maxsize=None)
def source_of(code: CodeType) -> Source:
    source = Source([], [])
    with contextlib.suppress(Exception):  # Generated code has no source, and a file may have changed.
        _collect(_body_of(code), None, source)
    return source


def _body_of(code: CodeType) -> list[ast.stmt]:
    import inspect

    lines = linecache.getlines(code.co_filename)
    if code.co_name == "<module>":
        return ast.parse("".join(lines)).body
    block = "".join(inspect.getblock(lines[code.co_firstlineno - 1 :]))
    # An `if` in front keeps the indentation, which a string of several lines would not let `dedent` take away.
    tree = ast.parse("if 1:\n" + textwrap.indent(block, " ", lambda line: not block[0].isspace()))
    ast.increment_lineno(tree, code.co_firstlineno - 2)
    return next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)).body


def _collect(block: list[ast.stmt], line_after: int | None, source: Source) -> None:
    for statement, following in zip(block, [*block[1:], None]):
        next_line = line_after if following is None else following.lineno
        if isinstance(statement, ast.For) and isinstance(statement.target, ast.Name):
            arguments = _range_arguments(statement.iter)
            if arguments is not None:
                after = None if statement.orelse else next_line
                source.loops.append(
                    Loop(statement.lineno, statement.end_lineno or 0, statement.target, arguments, after)
                )
        if isinstance(statement, (ast.If, ast.While)):
            lines = range(statement.test.lineno, (statement.test.end_lineno or 0) + 1)
            source.conditions.extend(Condition(lines, it, list(_operands(it))) for it in _conditions(statement.test))
        if not isinstance(statement, _FUNCTIONS):
            for name in ("body", "orelse"):
                # Only an `if` can be left by a jump, with nothing to clean up.
                _collect(getattr(statement, name, []), next_line if isinstance(statement, ast.If) else None, source)


def _range_arguments(iterable: ast.expr) -> list[ast.expr] | None:
    if not (isinstance(iterable, ast.Call) and iterable.args):
        return None
    name = getattr(iterable.func, "id", getattr(iterable.func, "attr", None))
    if name in _PROGRESS_BARS:
        return _range_arguments(iterable.args[0])
    return iterable.args if name in ("range", "trange") and all(map(_is_harmless, iterable.args)) else None


def _conditions(test: ast.expr) -> Iterator[ast.expr]:
    if isinstance(test, ast.BoolOp):
        for value in test.values:
            yield from _conditions(value)
    elif isinstance(test, ast.UnaryOp):
        yield from _conditions(test.operand)
    elif isinstance(test, (ast.Compare, ast.BinOp)) and _is_harmless(test):
        yield test


def _is_harmless(expression: ast.expr) -> bool:
    nodes = [node for node in ast.walk(expression) if isinstance(node, ast.expr)]
    functions = (getattr(node.func, "id", None) for node in nodes if isinstance(node, ast.Call))
    return all(isinstance(it, _HARMLESS_NODES) for it in nodes) and all(it in _HARMLESS_FUNCTIONS for it in functions)


def _operands(node: ast.AST) -> Iterator[ast.expr]:
    if isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)):
        yield node
    elif not isinstance(node, ast.Call):
        for child in ast.iter_child_nodes(node):
            yield from _operands(child)


@contextlib.contextmanager
def names_in(frame: FrameType) -> Iterator[dict[str, Any]]:
    """The frame's local names. Before Python 3.13 it keeps the copy that it hands out, and so every tensor in it."""
    names = frame.f_locals
    if names is frame.f_globals or not frame.f_code.co_flags & 1:  # Only a function's frame has fast locals.
        yield names
        return
    yield dict(names)
    if isinstance(names, dict) and frame.f_trace is None:
        names.clear()


def number_of(expression: ast.expr, frame: FrameType, names: dict[str, Any]) -> int | None:
    """None unless it is a whole number."""
    try:
        value = eval(_compiled(expression), frame.f_globals, names)
    except Exception:  # A name may have no value yet.
        return None
    return int(value) if type(value) is int or (type(value) is float and value.is_integer()) else None


@functools.lru_cache(maxsize=None)
def _compiled(expression: ast.expr, replaced: ast.expr | None = None) -> CodeType:
    class Replace(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> Any:
            is_replaced = replaced is not None and ast.dump(node) == ast.dump(replaced)
            return ast.Name(_VALUE, ast.Load()) if is_replaced else self.generic_visit(node)

    return compile(ast.fix_missing_locations(ast.Expression(Replace().visit(_as(ast.Load, expression)))), "", "eval")


def _as(context: type, expression: ast.expr) -> ast.expr:
    import copy

    expression = copy.deepcopy(expression)
    if hasattr(expression, "ctx"):
        expression.ctx = context()
    return expression


def next_turn(condition: Condition, counter: ast.expr, frame: FrameType, names: dict[str, Any]) -> int | None:
    """The value to come at which the condition first turns. None if it has turned before, or never does."""
    parts = (node for node in ast.walk(condition.expression) if isinstance(node, ast.expr) and node is not counter)
    numbers = {number_of(part, frame, names) for part in parts if counter not in ast.walk(part)}
    now, code = number_of(counter, frame, names), _compiled(condition.expression, counter)
    if now is None:
        return None

    def turns_at(value: int) -> bool:
        before, after = (eval(code, frame.f_globals, {**names, _VALUE: it}) for it in (value - 1, value))
        return type(after) in (bool, int) and bool(before) != bool(after)

    with contextlib.suppress(Exception):  # It may divide by zero.
        candidates = sorted(it + shift for it in numbers if it is not None and it > now for shift in (-1, 0, 1))
        return next((value for value in candidates if value > now and turns_at(value)), None)
    return None


def assign(counter: ast.expr, value: int, frame: FrameType) -> None:
    """Only a trace function may call this: Python takes a change of a local name from nowhere else."""
    is_global = isinstance(counter, ast.Name) and counter.id not in frame.f_locals
    statement = ast.fix_missing_locations(ast.Module([ast.Assign([_as(ast.Store, counter)], ast.Constant(value))], []))
    exec(compile(statement, "", "exec"), frame.f_globals, frame.f_globals if is_global else frame.f_locals)
