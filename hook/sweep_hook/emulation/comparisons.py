"""Comparisons of values that are not known. Their outcome stays open until the script reads what follows from it.

A mask or a count then gets the outcomes that make it largest. Whatever bounds it still does, such as a second mask that
is known. A condition is decided by made-up values, which pass a healthy run's checks.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Iterable

import torch

from ..torch.sites import Site
from . import ends, reporting, values
from .calls import Call, storage_with
from .ends import End, Kind
from .values import Certainty, Contents, Evaluation, Layout, Operand, Outcome, Unavailable

# The answers that gave the most when a line first read what follows from these comparisons.
_highest_answers: dict[tuple[Site, frozenset[Site]], dict[Site, bool]] = {}


def contents_of(call: Call, layout: Layout) -> Contents:
    """For a call that compares values which are partly or wholly made up."""
    site = reporting.current_site()
    is_partly_known = call.certainty is Certainty.PARTLY_MADE_UP
    compute = _compare_partly_known if is_partly_known else _compare_unknown
    contents = Contents(Certainty.POSSIBLE, functools.partial(compute, call, layout, site), call.depth)
    contents.comparisons, contents.is_mask = frozenset([site]), True
    if is_partly_known:
        contents.comparisons, contents.choices = contents.comparisons | call.comparisons, call.choices
    return contents


def open_if_unknown(tensor: Any) -> None:
    """Takes booleans of which nothing is known, as from a compiled kernel, for the result of a comparison here."""
    if tensor.dtype is torch.bool and values.is_followed(tensor) and values.contents_of(tensor) is None:
        site, layout = reporting.current_site(), Layout.of(tensor).whole_storage()
        if layout.is_small_enough():
            contents = Contents(Certainty.POSSIBLE, functools.partial(_compare_unknown, None, layout, site))
            contents.comparisons = frozenset([site])
            values.set_contents(tensor, contents)


def settle(tensor: Any) -> None:
    """Gives a mask or a count the values that it keeps from now on, so that all that it selects has one size.

    At its low end a mask keeps one element, since much code fails on none. A count is then 0, which a script may test.
    """
    operand = values.operand_of(tensor)
    if operand.contents is not None and operand.contents.comparisons:
        asked = {site: ends.guess(Kind.MASK, site) for site in _in_order(operand.contents.comparisons)}
        outcomes = {
            site: Outcome(not answer, has_exception=tensor.numel() > 1) if asked[site] is End.LOW else Outcome(answer)
            for site, answer in _answers_for_most(operand, asked).items()
        }
        settled = values.known(operand.contents.storage(Evaluation(outcomes)), operand.certainty)
        settled.choices, settled.is_mask = operand.contents.choices, operand.contents.is_mask
        values.set_contents(tensor, settled)


def evaluation_of_condition(operand: Operand) -> Evaluation:
    sites = _in_order(operand.contents.comparisons) if operand.contents else []
    asked = {site: end for site, end in ((site, ends.guess(Kind.CONDITION, site)) for site in sites) if end}
    answers = _answers_for_most(operand, asked) if asked else {}
    return Evaluation({site: Outcome(answer == (asked[site] is End.HIGH)) for site, answer in answers.items()})


def _answers_for_most(operand: Operand, sites: Iterable[Site]) -> dict[Site, bool]:
    """Starts from the better of all true and all false, and changes one comparison after the other."""
    whole = operand._replace(layout=operand.layout.whole_storage())

    def total(answers: dict[Site, bool]) -> float:
        return float(whole.on_cpu(Evaluation({site: Outcome(it) for site, it in answers.items()})).nansum())

    free = list(sites)
    key = reporting.current_site(), frozenset(free)
    if key not in _highest_answers:
        starts = [dict.fromkeys(free, True), dict.fromkeys(free, False)]
        most, best = max(((total(start), start) for start in starts), key=lambda pair: pair[0])
        for site in free if len(free) > 1 else ():
            other = {**best, site: not best[site]}
            most, best = max((most, best), (total(other), other), key=lambda pair: pair[0])
        _highest_answers[key] = best
    return _highest_answers[key]


def _in_order(sites: frozenset[Site]) -> list[Site]:
    """A set's order changes from one process to the next."""
    return sorted(sites, key=repr)


def _compare_unknown(call: Call | None, layout: Layout, site: Site, evaluation: Evaluation) -> Any:
    outcome = evaluation.outcomes.get(site)
    if outcome is None and call is not None:
        with contextlib.suppress(Unavailable):
            return storage_with(call.outputs(Evaluation(), values.make_up)[0], layout)
    answer, has_exception = outcome or Outcome(True)
    storage = layout.new_storage()
    elements = layout.whole_storage().view(storage).fill_(answer)
    if has_exception and len(elements) > 1:
        elements[0] = not answer
    return storage


def _compare_partly_known(call: Call, layout: Layout, site: Site, evaluation: Evaluation) -> Any:
    result = call.outputs(evaluation, values.make_up)[0]
    outcome = evaluation.outcomes.get(site)
    if outcome is not None:
        is_unknown = torch.zeros(result.shape, dtype=torch.bool, device="cpu")
        for operand in call.operands:
            is_unknown |= operand.on_cpu(evaluation).isnan()
        result.masked_fill_(is_unknown, outcome.answer)
        if outcome.has_exception and is_unknown.any():
            result[torch.unravel_index(is_unknown.flatten().byte().argmax(), result.shape)] = not outcome.answer
    return storage_with(result, layout)
