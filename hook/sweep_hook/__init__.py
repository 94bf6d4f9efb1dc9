"""What sweep runs inside a training script: it counts steps, reads the memory, and protects the user's files.

It runs on Python 3.8 with the standard library alone, and touches a framework only once the script has imported it.
"""


def install() -> None:
    from . import errors, guard, jax_script, link  # These need a trial's settings, which a calibration has not.
    from .patching import on_import
    from .torch import checkpointing
    from .torch import script as torch_script

    guard.install()
    link.send("loaded")
    errors.watch_cpu_errors()
    if link.EMULATION is not None:
        from . import emulation

        emulation.install()
    on_import("torch", torch_script.attach)
    checkpointing.watch_switches()
    on_import("jax", jax_script.attach)


def fork_if_offered() -> None:
    """Must be the last thing that Python does as it starts. It returns in the process that is to run the script."""
    from . import link

    settings = link.take_forking_settings()
    if settings is not None:
        from . import forking

        forking.start(settings)
