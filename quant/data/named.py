"""Load datasets by name: from `$QUANT_DATA_DIR`, which mirrors the Hub, or from the Hub."""

import os
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from quant.config import DatasetConfig
from quant.data.corpus import Corpus
from quant.data.readers import read_table, rows_corpus
from quant.errors import Refusal, first_line
from quant.model.download import HUB_ERRORS, commit_of, is_temporary, reason
from quant.utils.console import Fallbacks
from quant.utils.files import digest, file_digest

HUB_ROWS = 10_000  # streamed from the start of a `hub` dataset


class Unavailable(Refusal):
    """A dataset is neither in the mirror nor on the Hub, and trying again would not help."""


@dataclass(frozen=True)
class Named:
    """Where a corpus is on the Hub, and how the GPTQ paper's code scores it."""

    repo: str
    files: dict[str, str]  # by split: one file each, so that a repository is never listed
    scored_split: str
    column: str = "text"
    joiner: str = "\n\n"  # this and the next are as in `Corpus`
    continuous: bool = True
    scored_rows: int | None = None  # only the first so many rows and windows are scored
    scored_windows: int | None = None
    revision: str | None = None


_SPLITS = ("train", "validation", "test")
CORPORA = {
    "c4": Named(  # scored as the GPTQ code's "c4-new"
        "allenai/c4",
        {
            "train": "en/c4-train.00000-of-01024.json.gz",
            "validation": "en/c4-validation.00000-of-00008.json.gz",
        },
        scored_split="validation",
        joiner=" ",
        continuous=False,
        scored_rows=1100,
        scored_windows=256,
    ),
    "wikitext2": Named(
        "Salesforce/wikitext",
        {split: f"wikitext-2-raw-v1/{split}-00000-of-00001.parquet" for split in _SPLITS},
        scored_split="test",
    ),
    "ptb": Named(  # as "ptb-new"
        "ptb-text-only/ptb_text_only",
        {split: f"penn_treebank/{split}/0000.parquet" for split in _SPLITS},
        scored_split="test",
        column="sentence",
        joiner=" ",
        revision="refs/convert/parquet",  # the main branch needs a loading script
    ),
}


def in_mirror(*parts: str) -> Path | None:
    """That file or folder under `$QUANT_DATA_DIR`, if it is there."""
    mirror = os.environ.get("QUANT_DATA_DIR", "")
    path = Path(mirror, *parts).expanduser()
    return path if mirror and path.exists() else None


def named_corpus(name: str, split: str, revision: str | None = None) -> Corpus:
    """One of `CORPORA`. Its file is fetched now, and parsed only if its tokens are not cached."""
    named = CORPORA[name]
    if split not in named.files:
        raise Refusal(f"{name} has no split {split}. Choose from {', '.join(named.files)}.")
    file = named.files[split]
    mirrored = None if revision else in_mirror(named.repo, file)  # the mirror has no revisions
    try:
        options: Any = {"repo_type": "dataset", "revision": revision or named.revision}
        path = mirrored or Path(hf_hub_download(named.repo, file, **options))
    except HUB_ERRORS as error:
        raise _refusal(name, error, f" Put {named.repo}/{file} under $QUANT_DATA_DIR.") from error

    @cache
    def documents() -> Any:
        table = read_table(path)
        if named.column not in table.column_names:
            raise Refusal(f"{path} has no column {named.column}. Replace it with the Hub's file.")
        return table[named.column]

    content = digest(name, file_digest(path))
    return Corpus(name, content, documents, named.joiner, named.continuous, commit=commit_of(path))


def _refusal(name: str, error: BaseException, remedy: str = "") -> Refusal:
    """Only `Unavailable` lets a default fall back to other text, which a busy Hub must not do."""
    if is_temporary(error):
        return Refusal(f"Cannot get {name} for now ({reason(error)}). Run again later.{remedy}")
    return Unavailable(f"Cannot get {name} ({reason(error)}).{remedy}")


def hub_corpus(config: DatasetConfig, fallbacks: Fallbacks) -> Corpus:
    """The first rows of any dataset on the Hub, in the mirror, or in a folder."""
    from datasets import load_dataset_builder
    from datasets.exceptions import DatasetsError

    name = str(config.path)
    local = Path(name).expanduser()
    if config.revision and local.is_dir():
        raise Refusal(f"dataset.revision is for the Hub, but {name} is a folder. Leave it out.")
    folder = local if local.is_dir() else None if config.revision else in_mirror(name)
    try:
        builder = load_dataset_builder(str(folder or name), config.subset, revision=config.revision)
        rows = list(islice(builder.as_streaming_dataset(config.split), HUB_ROWS))
    except HUB_ERRORS as error:
        raise _refusal(f"the dataset {name}", error) from error
    except (DatasetsError, ValueError, RuntimeError) as error:
        raise Refusal(
            f"Cannot load {name}: {first_line(error)}. Check dataset.subset and dataset.split."
        ) from error
    corpus = rows_corpus(name, rows, config.column, fallbacks)
    return replace(corpus, commit=None if folder else builder.hash)  # the commit's hash


def python_manual() -> Corpus:
    """Real English that needs no download: the help topics that come with Python."""
    from pydoc_data.topics import topics

    documents = [topics[name] for name in sorted(topics)]
    return Corpus("pydoc", digest(documents), lambda: documents)
