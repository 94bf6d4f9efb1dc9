"""Turns a push to the Hugging Face Hub into a call that does nothing.

Its requests would be withheld anyway, but the client could not go on with a made-up response to them. The `push_to_hub`
of every library ends in the few methods of `HfApi` that are replaced here.
"""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

from ...patching import on_import, wrap
from . import hub_results, policy
from .request import Request

_DATASET_CLASSES = ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict")


def install() -> None:
    on_import("huggingface_hub.hf_api", _attach_to_api)
    on_import("huggingface_hub.file_download", lambda module: wrap(module, "get_hf_file_metadata", _describe_file))
    on_import("huggingface_hub.repocard", lambda module: wrap(module.RepoCard, "validate", _validate_card))
    on_import("huggingface_hub.utils._oauth_device", lambda module: wrap(module, "refresh_access_token", _keep_token))
    on_import("datasets", _attach_to_datasets)


def _attach_to_api(module: Any) -> None:
    wrappers: dict[str, Callable[..., Any]] = {
        name: functools.partial(_write, method, make_result)
        for name, (method, make_result) in hub_results.WRITES.items()
    }
    wrappers["get_full_repo_name"] = _get_full_repo_name
    for name, wrapper in wrappers.items():
        wrap(module.HfApi, name, wrapper)
        if hasattr(module, name):  # The package's functions are methods that it has already bound to one client.
            setattr(module, name, getattr(module.api, name))


def _attach_to_datasets(datasets: Any) -> None:
    """A data set's push would first convert all of it, and then read from the repository that was not made."""
    for name in _DATASET_CLASSES:
        wrap(getattr(datasets, name, None), "push_to_hub", _push_dataset)


def _withholds(method: str, endpoint: str | None = None) -> bool:
    """Whether writes to this Hub are withheld. If they are, one is listed."""
    request = Request(method, "", 0, endpoint or sys.modules["huggingface_hub.constants"].ENDPOINT, ())
    if policy.may_send(request):
        return False
    policy.report_withheld(request)
    return True


def _write(
    method: str, make_result: hub_results.Maker, original: Callable[..., Any], api: Any, /, *args: Any, **kwargs: Any
) -> Any:
    import inspect
    from concurrent.futures import Future

    if not _withholds(method, api.endpoint):
        return original(api, *args, **kwargs)
    # The client's decorators remove deprecated keywords, so the signature need not have all that a caller gives.
    arguments = {**inspect.signature(original).bind_partial(api, *args).arguments, **kwargs}
    result = make_result(api, arguments)
    if not arguments.get("run_as_future"):
        return result
    future: Future[Any] = Future()
    future.set_result(result)
    return future


def _push_dataset(push: Callable[..., Any], dataset: Any, /, repo_id: str, *args: Any, **kwargs: Any) -> Any:
    api = sys.modules["huggingface_hub"].HfApi(endpoint=sys.modules["datasets.config"].HF_ENDPOINT)
    if not _withholds("POST", api.endpoint):
        return push(dataset, repo_id, *args, **kwargs)
    repo_id = "/".join(repo_id.split("/")[:2])  # The name of a bucket may be followed by a path.
    return hub_results.commit(api, {**kwargs, "repo_id": repo_id, "repo_type": "dataset"})


def _get_full_repo_name(get_name: Callable[..., str], api: Any, /, model_id: str, **kwargs: Any) -> str:
    """Scripts call this before a push, and it fails without a token."""
    try:
        return get_name(api, model_id, **kwargs)
    except Exception:
        return f"{hub_results.UNKNOWN_USER}/{model_id}"


def _validate_card(validate: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """The Hub would be sent the whole card."""
    if not _withholds("POST"):
        validate(*args, **kwargs)


def _keep_token(refresh: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The Hub may replace the user's refresh token, and the new one would be lost with the trial's other writes.

    The client goes on with the token that it has when this fails.
    """
    if _withholds("POST"):
        raise PermissionError("sweep does not let a trial renew a token; run `hf auth whoami` to renew it")
    return refresh(*args, **kwargs)


def _describe_file(describe: Callable[..., Any], /, url: str, *args: Any, **kwargs: Any) -> Any:
    """Makes a repository that was not created seem empty, since a push first looks for the repository's card."""
    errors = sys.modules["huggingface_hub.utils"]
    try:
        return describe(url, *args, **kwargs)
    except errors.RepositoryNotFoundError as error:
        if not any(f"/{repo_id}/resolve/" in url for repo_id in hub_results.repos_not_created):
            raise
        # Version 1 of the client gave the error for a file that the server lacks a class of its own.
        remote_error = getattr(sys.modules.get("huggingface_hub.errors"), "RemoteEntryNotFoundError", None)
        raise (remote_error or errors.EntryNotFoundError)(f"{url} was not pushed", response=error.response) from None
