"""Split keywords, and the choice of one training split and one test split among several.

The keywords are those of Hugging Face's `datasets` library (`SPLIT_KEYWORDS` in its data_files.py).
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cifar_runs.data import checks
from cifar_runs.data.tree import Node

# In order of preference. A validation split is used for testing only if there is no test split.
TRAIN_KEYWORDS = ("train", "training")
TEST_KEYWORDS = ("test", "testing", "eval", "evaluation", "val", "valid", "validation", "dev")
KEYWORDS = (*TRAIN_KEYWORDS, *TEST_KEYWORDS)
# These also occur in the names of datasets, as in dev_train.parquet, so any other keyword takes precedence.
_WEAK_KEYWORDS = {"eval", "evaluation", "dev"}
# Words that do not distinguish one split from another. Spark writes directories called train.parquet.
_GENERIC_WORDS = {"data", "dataset", "set", "split", "images", "batch", "parquet", "snappy", "gzip", "zstd"}


@dataclass(frozen=True, eq=False)
class SplitFiles:
    """The files of one split.

    Attributes:
        name: The file, directory or split name that error messages show.
        keyword: One of `KEYWORDS`.
        qualifiers: The other words of the name, such as "fold1" or "corrupted".
        files: The shards, in order.
        is_declared: Whether a directory, a dataset card or a "-00000-of-00001" suffix marks the name as that of a whole
            split. Otherwise train_extra.parquet could be either another split or more of train.parquet.
    """

    name: str
    keyword: str
    qualifiers: frozenset[str]
    files: tuple[Node, ...]
    is_declared: bool

    @property
    def is_training(self) -> bool:
        return self.keyword in TRAIN_KEYWORDS


def find_keyword(name: str) -> str | None:
    """The split keyword that is a word of `name`, or None unless there is exactly one."""
    keywords = set(re.split("[^a-z]+", name.lower())) & set(KEYWORDS)
    keywords = keywords - _WEAK_KEYWORDS or keywords
    return keywords.pop() if len(keywords) == 1 else None


def mask_keyword(name: str, keyword: str) -> str:
    """`name` in lower case, with "/" in place of `keyword`."""
    return re.sub(f"(?<![a-z]){keyword}(?![a-z])", "/", name.lower())


def parse_qualifiers(masked_name: str) -> frozenset[str]:
    """The words of `masked_name`, each joined to the number after it: {"fold1", "v2"} for "/_fold_1-v2"."""
    words = map("".join, re.findall(r"([^\W\d_]+)(?:[-_. ]?(\d+))?|(\d+)", masked_name))
    return frozenset(words) - _GENERIC_WORDS


def select_by_keyword[Value](by_keyword: Mapping[str, Value]) -> tuple[Value | None, Value | None]:
    """The values of the preferred training keyword and of the preferred test keyword, or None where there is none."""
    train, test = (
        next((by_keyword[keyword] for keyword in keywords if keyword in by_keyword), None)
        for keywords in (TRAIN_KEYWORDS, TEST_KEYWORDS)
    )
    return train, test


def select_splits(
    directory: Node, splits: Sequence[SplitFiles], selected_file: Node | None
) -> tuple[SplitFiles | None, SplitFiles | None]:
    """The training split and the test split that belong together. `selected_file` is in one of them, if given."""
    train_splits = [split for split in splits if split.is_training]
    test_splits = [split for split in splits if not split.is_training]
    selected = next((split for split in splits if selected_file in split.files), None)
    if selected and not selected.is_training:
        return _match_split(directory, selected, train_splits) or _select_split(directory, train_splits), selected
    train = selected or _select_split(directory, train_splits)
    if train is None:
        return None, _select_split(directory, test_splits)
    test = _match_split(directory, train, test_splits)
    if test is None and test_splits:
        cause = f"has no test split that matches {train.name} (candidates: {_format_names(test_splits)})"
        raise checks.create_error(directory, f"{cause}. Pass a file of the split to test on as --data.")
    return train, test


def _match_split(directory: Node, split: SplitFiles, candidates: list[SplitFiles]) -> SplitFiles | None:
    """The counterpart of `split`: test_fold1 or else test for train_fold1, but never test_fold2 or test_corrupted."""
    matches = _filter_preferred_keyword([other for other in candidates if other.qualifiers <= split.qualifiers])
    closest = [match for match in matches if not any(match.qualifiers < other.qualifiers for other in matches)]
    return _get_only_split(directory, closest)


def _select_split(directory: Node, candidates: list[SplitFiles]) -> SplitFiles | None:
    """The split whose name is not an extension of another's: train, where train_v2 is declared beside it."""
    base_splits = [
        split
        for split in candidates
        if not (split.is_declared and any(other.qualifiers < split.qualifiers for other in candidates))
    ]
    return _get_only_split(directory, _filter_preferred_keyword(base_splits))


def _filter_preferred_keyword(splits: list[SplitFiles]) -> list[SplitFiles]:
    preferred = min((split.keyword for split in splits), key=KEYWORDS.index, default=None)
    return [split for split in splits if split.keyword == preferred]


def _get_only_split(directory: Node, splits: list[SplitFiles]) -> SplitFiles | None:
    if len(splits) > 1:
        role = "training" if splits[0].is_training else "test"
        raise checks.create_error(
            directory,
            f"has several {role} splits ({_format_names(splits)}). Pass a file of the one to use as --data. "
            f"If they are shards of one split, name them like {splits[0].keyword}-00000-of-{len(splits):05}.parquet.",
        )
    return splits[0] if splits else None


def _format_names(splits: list[SplitFiles]) -> str:
    return ", ".join(split.name for split in splits[:6])
