"""Keeps a trial from sending requests or reaching an experiment tracker, and from running unprotected.

src/script/protection/ is the other half, and does all that needs no knowledge of Python.
"""

from .. import link
from . import bytecode, interruptions, network, renames, trackers, whereabouts


def install() -> None:
    whereabouts.exit_unless_protected()
    bytecode.redirect()
    if link.GUARD["listener"]:
        interruptions.repeat_interrupted_calls()
    if link.GUARD["overlay"]:
        renames.copy_across_overlays()
    if link.GUARD["edited"] and (link.IN_TEMPLATE or not link.GUARD["overlay"]):
        from . import edits

        edits.redirect()
    if any(path.endswith(".py") for path in link.GUARD["edited"]):
        from . import edited_code

        edited_code.redirect()
    network.install()
    trackers.disable()
