"""Downloads from the Hugging Face Hub. Its client does the retrying, and keeps the offline copy."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import httpx

from quant.errors import Refusal, first_line, some
from quant.model.kinds import ADAPTER_CONFIG, ADAPTER_WEIGHTS, gguf_models, no_config_refusal
from quant.model.store import shard_names
from quant.model.weight_files import INDEX, main_weight_file
from quant.utils.console import say

HUB_ERRORS = (OSError, httpx.HTTPError, errors.EntryNotFoundError, errors.HFValidationError)
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_SMALL_FILES += ["LICENSE*", "NOTICE*", "USE_POLICY*", "README.md", "README.source.md"]


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int | None:
    answers = (each for each in _causes(error) if isinstance(each, errors.HfHubHTTPError))
    return next((answer.response.status_code for answer in answers), None)


def reason(error: BaseException) -> str:
    """Why a request failed, in a few words."""
    if any(isinstance(each, errors.RevisionNotFoundError) for each in _causes(error)):
        return "it has no such revision"
    if status := _status(error):
        return f"the Hub answered {status}"
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        return f"it is not cached, and: {first_line(error.__cause__)}"
    return first_line(error)


def is_temporary(error: BaseException) -> bool:
    """Whether the Hub is there but busy, so that the same request may well work later."""
    status = _status(error) or 0
    is_slow = any(isinstance(each, httpx.ReadTimeout) for each in _causes(error))
    return is_slow or status in (408, 429) or status >= 500


def commit_of(path: Path) -> str | None:
    """The commit that a file or a folder in the Hub's cache belongs to; None for any other."""
    for folder in (path, *path.parents):
        is_in_repo = folder.parent.parent.name.startswith(("models--", "datasets--"))
        if is_in_repo and folder.parent.name == "snapshots":
            return folder.name
    return None


def download_model(repo: str, revision: str | None) -> Path:
    """The small files and one set of weights (a repository may have several), of one commit."""
    with _explaining_failures(repo, revision, "folder"):
        try:
            folder = Path(hub.hf_hub_download(repo, "config.json", revision=revision)).parent
        except errors.RemoteEntryNotFoundError:
            raise no_config_refusal(repo, hub.list_repo_files(repo, revision=revision)) from None
        _add_files(repo, folder)
    return folder


def download_adapter(repo: str, revision: str | None) -> Path:
    """A folder with the repository's PEFT adapter, if it has one."""
    with _explaining_failures(repo, revision, "folder"):
        files = [ADAPTER_CONFIG, ADAPTER_WEIGHTS]
        return Path(hub.snapshot_download(repo, revision=revision, allow_patterns=files))


def download_files(repo: str, names: list[str], revision: str | None) -> list[Path]:
    """Those GGUF files of a repository and no others, all of one commit."""
    paths: list[Path] = []
    with _explaining_failures(f"{repo}/{names[0]}", revision, "file"):
        for name in names:
            commit = commit_of(paths[0]) if paths else revision
            try:
                paths.append(Path(hub.hf_hub_download(repo, name, revision=commit)))
            except errors.RemoteEntryNotFoundError:
                others = some(gguf_models(hub.list_repo_files(repo, revision=commit)), 30)
                raise Refusal(
                    f"{repo} has no {name}. Its GGUF models: {others or 'none'}."
                ) from None
    return paths


@contextmanager
def _explaining_failures(model: str, revision: str | None, kind: str) -> Iterator[None]:
    """`kind` is what the name would be on the disk: a folder or a file."""
    try:
        yield
    except HUB_ERRORS as error:
        if is_temporary(error):
            raise Refusal(
                f"Cannot get {model} for now ({reason(error)}). Run again later."
            ) from error
        name = f"{model} at {revision}" if revision else model
        raise Refusal(
            f"Cannot find the model {name}: there is no such {kind}, and it cannot be had from the "
            f"Hub ({reason(error)}). Check the name, or `hf auth login` for a gated model."
        ) from error


def _add_files(repo: str, folder: Path) -> None:
    """Complete the snapshot in `folder`. What is cached for its commit costs no request."""
    commit = folder.name

    def add(files: list[str]) -> None:
        hub.snapshot_download(repo, revision=commit, allow_patterns=files, ignore_patterns=["*/*"])

    try:
        add(_SMALL_FILES)
        files = [file.path for file in hub.get_cached_repo_tree(repo, revision=commit)]
    except (errors.LocalEntryNotFoundError, errors.CachedRepoTreeNotFoundError) as error:
        if is_temporary(error):
            raise
        # transformers caches only the files that it loads, which is all that is needed.
        say(f"note: The Hub cannot be reached, so the cached files of {repo} are used as they are.")
        return
    main = main_weight_file(folder, files, repo)
    add(shard_names(folder / main) if main.endswith(INDEX) else [main])
