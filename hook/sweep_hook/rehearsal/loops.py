"""Reads the loops and the conditions of a running function from its source, and their numbers from its frame."""

from __future__ import annotations

import ast
import contextlib
import functools
import linecache
import sys
import textwrap
from types import CodeType, FrameType
from typing import Any, Iterator, NamedTuple

from ..torch import sites

# Evaluating these has no effect on the script.
_HARMLESS_NODES = (ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call)
_HARMLESS_FUNCTIONS = ("len", "int", "min", "max", "range")
_PROGRESS_BARS = ("tqdm", "track")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_CAN_LEAVE_LOOPS = sys.version_info >= (3, 9)  # Python 3.8 crashes on the jump that `moves.py` makes.
_VALUE = "_sweep_value"


class Loop(NamedTuple):
    """A `for` over a range."""

    lines: range
    counter: ast.expr
    function: str  # `range`, or tqdm's `trange`.
    arguments: list[ast.expr]


class Condition(NamedTuple):
    """A comparison or a remainder in the test of an `if` or a `while`."""

    lines: range  # Those of the whole test.
    expression: ast.expr
    operands: list[ast.expr]  # Its names and attributes, of which one may be a counter.


class Source(NamedTuple):
    loops: list[Loop]  # The outermost comes first.
    conditions: list[Condition]
    other_loops: list[range]  # The lines of each loop that is over no range.


@functools.lru_cache(maxsize=None)
def source_of(code: CodeType) -> Source:
    source = Source([], [], [])
    with contextlib.suppress(Exception):  # Generated code has no source, and a file may have changed.
        _collect(_body_of(code), source)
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


def _collect(block: list[ast.stmt], source: Source) -> None:
    for statement in block:
        call = _range_call(statement.iter) if isinstance(statement, ast.For) and _CAN_LEAVE_LOOPS else None
        lines = range(statement.lineno, (statement.end_lineno or 0) + 1)
        if isinstance(statement, ast.For) and call is not None:
            source.loops.append(Loop(lines, statement.target, *call))
        elif isinstance(statement, (ast.For, ast.While)):
            source.other_loops.append(lines)
        if isinstance(statement, (ast.If, ast.While)):
            lines = range(statement.test.lineno, (statement.test.end_lineno or 0) + 1)
            source.conditions.extend(Condition(lines, it, list(_operands(it))) for it in _conditions(statement.test))
        if not isinstance(statement, _FUNCTIONS):
            _collect([*getattr(statement, "body", ()), *getattr(statement, "orelse", ())], source)


def _range_call(iterable: ast.expr) -> tuple[str, list[ast.expr]] | None:
    """The name of the function that makes the range, and its arguments."""
    if not (isinstance(iterable, ast.Call) and iterable.args):
        return None
    name = getattr(iterable.func, "id", None)
    if getattr(iterable.func, "attr", name) in _PROGRESS_BARS:
        return _range_call(iterable.args[0])
    return (name, iterable.args) if name in ("range", "trange") and all(map(_is_harmless, iterable.args)) else None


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


def frames() -> Iterator[FrameType]:
    """Those of the script and of its libraries, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        file = frame.f_code.co_filename
        if sites.user_file_name(file) or sites.library_file_name(file):
            yield frame
        frame = frame.f_back


def most_rounds_around_loop() -> int | None:
    """How often at most the loop over a loader, which is asking for a batch, is run. None if that cannot be told."""
    rounds, other_loops = 1, 0
    for frame in frames():
        source = source_of(frame.f_code)
        other_loops += sum(frame.f_lineno in lines for lines in source.other_loops)
        for loop in source.loops:
            if frame.f_lineno in loop.lines:
                with names_in(frame) as names:
                    values = range_of(loop, frame, names)
                rounds *= len(values or ())
    return rounds if other_loops <= 1 and rounds else None


def range_of(loop: Loop, frame: FrameType, names: dict[str, Any]) -> range | None:
    numbers = [number_of(argument, frame, names) for argument in loop.arguments]
    known = [number for number in numbers if number is not None]
    return range(*known) if len(known) == len(numbers) and known[2:] != [0] else None


@contextlib.contextmanager
def names_in(frame: FrameType) -> Iterator[dict[str, Any]]:
    """The frame's local names. Before Python 3.13 it keeps the copy that it hands out, and so every tensor in it."""
    names = frame.f_locals
    if names is frame.f_globals or not frame.f_code.co_flags & 1:  # Only a function's frame has fast locals.
        yield names
        return
    yield dict(names)
    if isinstance(names, dict):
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
    if (number_of(counter, frame, dict(frame.f_locals)) or 0) >= value:
        return
    is_global = isinstance(counter, ast.Name) and counter.id not in frame.f_locals
    statement = ast.fix_missing_locations(ast.Module([ast.Assign([_as(ast.Store, counter)], ast.Constant(value))], []))
    exec(compile(statement, "", "exec"), frame.f_globals, frame.f_globals if is_global else frame.f_locals)
