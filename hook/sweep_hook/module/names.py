"""The usual names of parameters, and the test for a misspelt one. The names of a config's keys are in src/config/."""

from __future__ import annotations

from typing import Iterable

# The arguments with which a factory is told what to make.
FACTORY_CHOICE = ("model_name", "name", "arch", "architecture")
# The arguments that take a whole section.
_CONFIG = ("cfg", "config", "conf", "configs", "args", "opt", "opts", "hparams", "params")
CHECKPOINTING = ("use_checkpoint", "use_checkpointing", "gradient_checkpointing", "grad_checkpointing", "with_cp")
TOKENS = ("input_ids", "idx", "ids", "tokens", "token_ids")
LABELS = ("labels", "label", "targets", "target")


def normalize(name: str) -> str:
    """The form in which names are compared: only the letters and digits, in lower case."""
    return "".join(letter for letter in name.lower() if letter.isalnum())


def is_for_section(parameter: str) -> bool:
    """`cfg` and `net_cfg` take the model's section, but `norm_cfg` does not."""
    owner, _, kind = parameter.rpartition("_")
    return kind in _CONFIG and owner in ("", "model", "net", "network", "arch")


def intended(name: str, candidates: Iterable[str]) -> str | None:
    """The candidate that `name` is a typo of. A false alarm refuses a good config, so the test is strict.

    Only this process sees a signature, so src/config/typos.rs cannot decide. tests/cases/typos.json holds both to the
    same answers.
    """
    return next((candidate for candidate in candidates if _is_typo(normalize(name), normalize(candidate))), None)


def _is_typo(name: str, known: str) -> bool:
    differs_only_in_number = name.rstrip("0123456789") == known.rstrip("0123456789")
    if differs_only_in_number or abs(len(name) - len(known)) > 2:
        return False
    edits = _edit_distance(name, known)
    has_same_letters = set(name) == set(known)
    if len(known) < 5:
        return edits == 1 and has_same_letters
    allowed_edits = 1 if len(known) < 10 else 2
    return edits <= allowed_edits and (name[:1] == known[:1] or (edits == 1 and has_same_letters))


def _edit_distance(first: str, second: str) -> int:
    """How many letters must be added, dropped, replaced or swapped with their neighbour."""
    rows = [list(range(len(second) + 1))]
    for i, letter in enumerate(first, start=1):
        row = [i]
        for j, other in enumerate(second, start=1):
            edits = min(rows[-1][j] + 1, row[-1] + 1, rows[-1][j - 1] + (letter != other))
            if i > 1 and j > 1 and letter == second[j - 2] and other == first[i - 2]:
                edits = min(edits, rows[-2][j - 2] + 1)
            row.append(edits)
        rows.append(row)
    return rows[-1][-1]
