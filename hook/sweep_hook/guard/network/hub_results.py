"""What the methods of the Hub's client that write return in a trial, where they do nothing."""

from __future__ import annotations

import sys
from typing import Any, Callable, Dict

# A maker is given the client and the call's arguments by name.
Maker = Callable[[Any, Dict[str, Any]], Any]

UNKNOWN_USER = "sweep-trial"
_COMMIT_ID = "0" * 40

# The repositories that the script believes it has created.
repos_not_created: set[str] = set()


def commit(api: Any, arguments: dict[str, Any]) -> Any:
    import inspect

    commit_class = sys.modules["huggingface_hub.hf_api"].CommitInfo
    repo_url = _url(api, arguments.get("repo_type"), _full_name(api, arguments["repo_id"], arguments))
    fields = {
        "commit_url": f"{repo_url}/commit/{_COMMIT_ID}",
        "commit_message": arguments.get("commit_message") or "",
        "commit_description": arguments.get("commit_description") or "",
        "oid": _COMMIT_ID,
        "pr_url": f"{repo_url}/discussions/1" if arguments.get("create_pr") else None,
    }
    if "_endpoint" in inspect.signature(commit_class.__init__).parameters:
        fields["_endpoint"] = api.endpoint
    return commit_class(**fields)


def _repo(api: Any, arguments: dict[str, Any]) -> Any:
    repo_id = _full_name(api, arguments["repo_id"], arguments)
    repos_not_created.add(repo_id)
    url = _url(api, arguments.get("repo_type"), repo_id)
    return sys.modules["huggingface_hub.hf_api"].RepoUrl(url, endpoint=api.endpoint)


def _bucket(api: Any, arguments: dict[str, Any]) -> Any:
    url = _url(api, "bucket", _full_name(api, arguments["bucket_id"], arguments))
    return sys.modules["huggingface_hub"].BucketUrl(url, endpoint=api.endpoint)


def _nothing(api: Any, arguments: dict[str, Any]) -> None:
    return None


def _url(api: Any, kind: str | None, name: str) -> str:
    return f"{api.endpoint}/{name}" if kind in (None, "model") else f"{api.endpoint}/{kind}s/{name}"


def _full_name(api: Any, name: str, arguments: dict[str, Any]) -> str:
    """The Hub puts a name without an owner under the user's, and hub.py makes a user up if there is no token."""
    return name if "/" in name else api.get_full_repo_name(name, token=arguments.get("token"))


# For each method of `HfApi`, the HTTP method by which it is listed as withheld, and the maker of its result.
# `upload_file`, `delete_file` and `delete_folder` call `create_commit`.
WRITES: dict[str, tuple[str, Maker]] = {
    "create_repo": ("POST", _repo),
    "create_commit": ("POST", commit),
    "upload_folder": ("POST", commit),
    "delete_files": ("POST", commit),
    "upload_large_folder": ("POST", _nothing),
    "preupload_lfs_files": ("POST", _nothing),
    "create_branch": ("POST", _nothing),
    "create_tag": ("POST", _nothing),
    "move_repo": ("POST", _nothing),
    "super_squash_history": ("POST", _nothing),
    "update_repo_settings": ("PUT", _nothing),
    "update_repo_visibility": ("PUT", _nothing),
    "delete_repo": ("DELETE", _nothing),
    "delete_branch": ("DELETE", _nothing),
    "delete_tag": ("DELETE", _nothing),
    "create_bucket": ("POST", _bucket),
    "batch_bucket_files": ("POST", _nothing),
    "delete_bucket": ("DELETE", _nothing),
}
