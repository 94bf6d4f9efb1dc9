"""Keeps a trial off experiment trackers, whatever `--network` allows."""

from __future__ import annotations

import os
from typing import Any, Callable

from .. import link
from ..patching import on_import, wrap

# Each of these arguments of `trackio.init` names a place to send to, and so does its variable TRACKIO_NAME.
_TRACKIO_DESTINATIONS = ("space_id", "server_url", "dataset_id", "bucket_id", "webhook_url")


def disable() -> None:
    """sweep has set each tracker's variable. The calls that are replaced here would override it."""
    on_import("wandb", _disable_start_and_login)
    on_import("swanlab", _disable_start_and_login)
    on_import("neptune", lambda neptune: wrap(getattr(neptune, "Run", None), "__init__", _start_in_debug_mode))
    on_import("mlflow", lambda mlflow: wrap(mlflow, "set_tracking_uri", _set_local_mlflow_uri))
    on_import("mlflow.tracking._tracking_service.utils", _keep_mlflow_local)
    on_import("trackio", _keep_trackio_local)


def _disable_start_and_login(tracker: Any) -> None:
    wrap(tracker, "init", _start_disabled)
    wrap(tracker, "login", lambda *_, **__: True)


def _start_disabled(init: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return init(*args, **{**kwargs, "mode": "disabled"})


def _start_in_debug_mode(init: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    init(*args, **{**kwargs, "mode": "debug"})


def _local_mlflow_uri(*_: Any, **__: Any) -> str:
    return "file://" + os.path.join(link.TRIAL_FOLDER, "mlruns")


def _set_local_mlflow_uri(set_tracking_uri: Callable[[str], None], /, *_: Any, **__: Any) -> None:
    set_tracking_uri(_local_mlflow_uri())


def _keep_mlflow_local(utils: Any) -> None:
    """Every client gets its URI from these two functions, whether an argument or a variable names the server."""
    wrap(utils, "get_tracking_uri", _local_mlflow_uri)
    wrap(utils, "_resolve_tracking_uri", _local_mlflow_uri)


def _keep_trackio_local(trackio: Any) -> None:
    wrap(trackio, "init", _start_trackio_locally)
    wrap(trackio, "sync", _skip_deployment)
    wrap(trackio, "freeze", _skip_deployment)


def _start_trackio_locally(init: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    import inspect

    call = inspect.signature(init).bind(*args, **kwargs)
    for name in _TRACKIO_DESTINATIONS:
        call.arguments.pop(name, None)
        os.environ.pop(f"TRACKIO_{name.upper()}", None)
    if call.arguments.get("resume") == "must":  # The trial's own database lacks the user's runs.
        call.arguments["resume"] = "allow"
    return init(*call.args, **call.kwargs)


def _skip_deployment(*_: Any, **__: Any) -> str:
    """Returns the name of the Space that Trackio would have filled."""
    return "sweep-trial/trackio"
