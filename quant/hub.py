"""Reaching the Hugging Face Hub, and finding out within seconds when that is not possible."""

from pathlib import Path

from huggingface_hub import (
    HfApi,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError
from huggingface_hub.utils import httpx

from quant.errors import first_line

TIMEOUT = 8  # seconds for the Hub's first answer
HUB_ERRORS = (OSError, httpx.HTTPError, EntryNotFoundError, HFValidationError)


class Unreachable(Exception):
    """A file cannot be had from the Hub. The message says why."""


def reason(error: BaseException) -> str:
    """Why a request failed, in a few words."""
    if isinstance(error, HfHubHTTPError):
        return f"the Hub answered {error.response.status_code}"
    return first_line(error)


def probe(repo: str, file: str, kind: str = "model", revision: str | None = None) -> None:
    """Ask for a file's metadata once, where a download would retry for minutes."""
    try:
        url = hf_hub_url(repo, file, repo_type=kind, revision=revision)
        get_hf_file_metadata(url, timeout=TIMEOUT)
    except HUB_ERRORS as error:
        raise Unreachable(reason(error)) from error


def probe_dataset(repo: str) -> None:
    """Raise one of `HUB_ERRORS` at once, where `datasets` would retry for minutes."""
    HfApi().dataset_info(repo, timeout=TIMEOUT)


def fetch(repo: str, file: str, kind: str = "model", revision: str | None = None) -> Path:
    """One file of a repository. An earlier download serves if the Hub does not."""
    try:
        probe(repo, file, kind, revision)
        return Path(hf_hub_download(repo, file, repo_type=kind, revision=revision))
    except (Unreachable, *HUB_ERRORS) as error:
        is_valid_id = not isinstance(error.__cause__, HFValidationError)
        if is_valid_id:  # or the cache would reject it too
            earlier = try_to_load_from_cache(repo, file, repo_type=kind, revision=revision)
            if isinstance(earlier, str):
                return Path(earlier)
        raise Unreachable(reason(error)) from error
