"""Reads from a script's source what its other ranks would do at the line that rank 0 is running.

To rank 0, `"cuda:0"` and `f"cuda:{rank}"` are the same value, and a line under `if rank == 0` is like any other. Only
the source tells them apart. A name is followed to all that is assigned to it, and a parameter to the caller's argument.
"""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import os
import re
import sys
from types import CodeType, FrameType
from typing import Any, Iterator, NamedTuple

# Names and strings that speak of a rank, such as `local_rank`, `"SLURM_PROCID"` and `is_global_zero`.
_RANK_WORDS = re.compile(
    r"(?i)rank|procid|localid|process_index|master(?!_(addr|port))|is_\w*(main|zero|primary|chief|leader)|main_process"
)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_EXITS = (ast.Return, ast.Continue, ast.Break)
_RANK = ast.Constant("rank")  # It stands for what is taken to be the rank, whatever its name.
_SPAWN_FILE = os.path.join("torch", "multiprocessing", "spawn.py")


class Place(NamedTuple):
    """A line that is running, and the lines that have called it."""

    code: CodeType
    line: int
    caller: Place | None

    @classmethod
    def of(cls, frame: FrameType) -> Place:
        return cls(frame.f_code, frame.f_lineno or 0, cls.of(frame.f_back) if frame.f_back else None)


def calls_at(place: Place) -> list[ast.Call]:
    return [node for node in _nodes_around(place.code.co_filename, place.line) if isinstance(node, ast.Call)]


def name_of(call: ast.Call) -> str:
    """The last part of the function's name, such as `load` for `torch.load`."""
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def argument(call: ast.Call, position: int | None, keyword: str) -> ast.expr | None:
    if position is not None and position < len(call.args):
        return call.args[position]
    return next((it.value for it in call.keywords if it.arg == keyword), None)


def value_of(node: ast.AST, frame: FrameType) -> Any:
    """That of a literal, a variable or an attribute that is stored. It runs no code, and is None for anything else."""
    if isinstance(node, ast.Name):
        return _variable(node.id, frame)
    if isinstance(node, ast.Attribute):
        return getattr(value_of(node.value, frame), "__dict__", {}).get(node.attr)
    if isinstance(node, ast.Call) and name_of(node) == "device" and len(node.args) == 1:
        return value_of(node.args[0], frame)
    return node.value if isinstance(node, ast.Constant) else None


@functools.lru_cache(maxsize=None)
def may_run_on_some_ranks(place: Place) -> bool:
    """Whether this line or a caller's is under a condition on the rank, or under `with torch.cuda.device(rank)`."""
    conditions = _conditions_of(place.code.co_filename, place.line)
    if any(may_depend_on_rank(condition, place) for condition in conditions):
        return True
    return place.caller is not None and may_run_on_some_ranks(place.caller)


@functools.lru_cache(maxsize=None)
def may_depend_on_rank(node: ast.AST, place: Place) -> bool:
    pending, seen = [(node, place)], set()
    while pending:
        node, place = item = pending.pop()
        if item in seen or _asks_whether_distributed(node):
            continue
        seen.add(item)
        words = [getattr(node, field, None) for field in ("id", "attr", "value")]
        if _picks_number_zero(node) or any(isinstance(word, str) and _RANK_WORDS.search(word) for word in words):
            return True
        pending += _definitions(node, place) or []
        if not isinstance(node, ast.Attribute):  # One attribute of an object says nothing of its others.
            pending += [(child, place) for child in ast.iter_child_nodes(node)]
    return False


@functools.lru_cache(maxsize=None)
def is_written_out(node: ast.AST, place: Place, followed: frozenset[ast.AST] = frozenset()) -> bool:
    """Whether a device is made of literals alone, so that it is certainly the same for every rank."""
    parts: list[tuple[ast.AST, Place]] | None = None
    if isinstance(node, ast.Constant):
        return True
    if isinstance(node, ast.IfExp) and not may_depend_on_rank(node.test, place):
        parts = [(node.body, place), (node.orelse, place)]
    elif isinstance(node, ast.Call) and name_of(node) in ("device", "cuda"):
        parts = [(it, place) for it in (*node.args, *(keyword.value for keyword in node.keywords))]
    elif isinstance(node, ast.Dict):
        parts = [(it, place) for it in node.values]
    elif isinstance(node, ast.Lambda):
        parts = [(node.body, place)]
    elif node not in followed:
        parts = _definitions(node, place)
    return bool(parts) and all(is_written_out(*part, followed | {node}) for part in parts or ())


def _variable(name: str, frame: FrameType) -> Any:
    """Before Python 3.13 a function's frame keeps the copy of its variables that it hands out, and so their tensors."""
    variables = frame.f_locals
    value = variables.get(name, frame.f_globals.get(name))
    is_copy = isinstance(variables, dict) and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and sys.getrefcount(variables) <= 3:  # Otherwise the script has the same copy, from `locals()`.
        variables.clear()
    return value


def _picks_number_zero(node: ast.AST) -> bool:
    """In `gpu == 0`, any name may be the rank's."""
    if not isinstance(node, ast.Compare) or not isinstance(node.ops[0], (ast.Eq, ast.NotEq)):
        return False
    return _dotted_name(node.left) is not None and getattr(node.comparators[0], "value", None) == 0


def _asks_whether_distributed(node: ast.AST) -> bool:
    """All ranks agree on `rank != -1`, `rank >= 0`, `rank is None` and `"RANK" in os.environ`."""
    if not isinstance(node, ast.Compare):
        return False
    operator, other = node.ops[0], node.comparators[0]
    if isinstance(other, ast.Constant):
        return other.value is None or (other.value == 0 and isinstance(operator, (ast.GtE, ast.Lt)))
    is_negative = isinstance(other, ast.UnaryOp) and isinstance(other.op, ast.USub)
    return is_negative or (isinstance(operator, (ast.In, ast.NotIn)) and isinstance(node.left, ast.Constant))


def _definitions(node: ast.AST, place: Place) -> list[tuple[ast.AST, Place]] | None:
    """What a variable or an attribute may hold, and the conditions under which it is assigned."""
    name, file = _dotted_name(node), place.code.co_filename
    if name is None:
        return None
    if isinstance(node, ast.Attribute):
        found = _assignments(_tree(file), name, with_functions=True)
        # An attribute that this file assigns may also get a value from elsewhere, unless it is the object's own.
        return [(it, place) for it in found] + ([] if name.startswith("self.") else [(node, place)])
    functions = [it for it in _nodes_around(file, getattr(node, "lineno", 0)) if isinstance(it, _FUNCTIONS)]
    for function in reversed(functions):
        parts = [(it, place) for it in _assignments(function, name)] + _arguments_for(name, function, place)
        if parts:
            return parts
    return [(it, place) for it in _assignments(_tree(file), name)]


def _arguments_for(name: str, function: Any, place: Place) -> list[tuple[ast.AST, Place]]:
    """What the caller has passed, if `name` is a parameter. A bare node stands for a value that is not known."""
    signature, caller = function.args, place.caller
    positional = [it.arg for it in (*signature.posonlyargs, *signature.args)]
    keywords = [it.arg for it in signature.kwonlyargs]
    if name not in positional + keywords:
        return []
    if caller is not None and caller.code.co_filename.endswith(_SPAWN_FILE) and positional[:1] == [name]:
        return [(_RANK, place)]
    calls = [it for it in calls_at(caller) if name_of(it) == getattr(function, "name", None)] if caller else []
    if caller is None or len(calls) != 1 or any(isinstance(it, ast.Starred) for it in calls[0].args):
        return [(ast.AST(), place)]
    call, passed = calls[0], positional[1:] if positional[:1] in (["self"], ["cls"]) else positional
    given = argument(call, passed.index(name) if name in passed else None, name)
    if given is not None:
        return [(given, caller)]
    defaults = dict((*zip(reversed(positional), reversed(signature.defaults)), *zip(keywords, signature.kw_defaults)))
    has_unnamed_keywords = any(it.arg is None for it in call.keywords)
    return [(ast.AST() if has_unnamed_keywords else defaults.get(name) or ast.AST(), place)]


@functools.lru_cache(maxsize=None)
def _assignments(scope: ast.AST, name: str, with_functions: bool = False) -> list[ast.AST]:
    """What a scope assigns to a name, or defines under it. An assignment under an `if` is a conditional expression."""
    found: list[ast.AST] = []
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, _FUNCTIONS) and not (with_functions or _shares(node, name)):
            found += [node] if getattr(node, "name", None) == name else []
            continue
        targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
        if any(_dotted_name(it) == name for target in filter(None, targets) for it in _parts_of_target(target)):
            is_plain = isinstance(node, (ast.Assign, ast.AnnAssign, ast.NamedExpr))
            value: Any = getattr(node, "value", None) or getattr(node, "iter", None) or ast.AST()
            found.append(value if is_plain else ast.Starred(value, ast.Load()))  # The name gets only a part of it.
        inner: list[Any] = _assignments(node, name, with_functions)
        found += [ast.IfExp(node.test, it, it) for it in inner] if isinstance(node, ast.If) else inner
    return found


def _shares(function: ast.AST, name: str) -> bool:
    declarations = (it for it in ast.iter_child_nodes(function) if isinstance(it, (ast.Global, ast.Nonlocal)))
    return any(name in it.names for it in declarations)


def _parts_of_target(target: ast.AST) -> list[Any]:
    return target.elts if isinstance(target, (ast.Tuple, ast.List)) else [target]


def _dotted_name(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute):
        owner = _dotted_name(node.value)
        return owner and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _conditions_of(file: str, line: int) -> Iterator[ast.AST]:
    """The tests that the line is under, and those of earlier statements that may have left its block."""
    around = _nodes_around(file, line)
    start = max((index for index, node in enumerate(around) if isinstance(node, _FUNCTIONS[:2])), default=0)
    for node in around[start:]:
        if isinstance(node, (ast.If, ast.IfExp, ast.While)):
            yield node.test
        elif isinstance(node, ast.BoolOp):
            yield from node.values[:-1]
        elif isinstance(node, ast.With):
            managers = (item.context_expr for item in node.items)
            yield from (_RANK for it in managers if isinstance(it, ast.Call) and name_of(it).startswith("device"))
        for child in ast.iter_child_nodes(node):
            is_earlier = isinstance(child, ast.If) and (child.end_lineno or line) < line
            if is_earlier and isinstance(child, ast.If) and isinstance(child.body[-1], _EXITS):
                yield child.test


@functools.lru_cache(maxsize=None)
def _nodes_around(file: str, line: int) -> list[ast.AST]:
    """All that span the line, outermost first."""
    nodes = [_tree(file)]
    for node in nodes:
        for child in ast.iter_child_nodes(node):
            if getattr(child, "lineno", line) <= line <= getattr(child, "end_lineno", line):
                nodes.append(child)
    return nodes


@functools.lru_cache(maxsize=None)
def _tree(file: str) -> ast.AST:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # The file has changed, or is not Python.
        return ast.Module([], [])
