"""Parse shard indices from file names, and check that the shards of a split are complete."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from enum import Enum
from typing import NamedTuple

from cifar_runs.data import checks
from cifar_runs.data.splits import mask_keyword
from cifar_runs.data.tree import Node

# Writers add a hash (datasets, PyArrow) or a UUID and a counter (Spark) to make a file name unique.
_UNIQUE_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}([-.]c[0-9]{3})?|[0-9a-f]{16,}")
_SHARD_WORD = r"(?<![a-z])(?:part|partition|shard|chunk|batch)[-_. ]?"
# The number after one of these words tells alternatives apart, whatever its format: fold_0001, fold-1-of-5.
_VARIANT_WORD = r"(?<![a-z])(k?fold|cv|split|v|ver|version|rev|seed|run|trial|level|severity)[-_. ]?"
_VARIANT_NUMBER = re.compile(_VARIANT_WORD + r"(?!0[0-9]{4}-of-)([0-9]+)(?:[-_]of[-_][0-9]+)?")
_END = r"(?![a-z0-9#])"  # parse_shard_name appends "#" to a variant's number


class IndexFormat(Enum):
    """Patterns of a shard index, from the least to the most ambiguous. "/" is the masked split keyword."""

    WITH_COUNT = rf"(?:{_SHARD_WORD})?(?P<index>[0-9]+)[-_]of[-_](?P<count>[0-9]+)"  # train-00000-of-00002
    PADDED = rf"(?:{_SHARD_WORD}|(?<![a-z0-9]))(?P<index>0[0-9]{{3,}}){_END}"  # 0000, written by libraries from 0
    AFTER_SHARD_WORD = rf"{_SHARD_WORD}(?P<index>[0-9]+){_END}"  # train_part1
    BARE = rf"(?:^|(?<=/))[-_. ]*(?P<index>[0-9]+){_END}"  # train_1, but also train_2017
    AFTER_OTHER_WORD = rf"(?<![0-9])(?P<index>[0-9]+){_END}"  # train_pets_0, but also cifar10_train


class ShardName(NamedTuple):
    """A parsed file name.

    Attributes:
        stem: The name without its extension, split keyword and unique ID.
        base: `stem` without the shard index. It is equal for all shards of a split.
        index_format: How the name gives the index, or None if it has no number.
        shard_index: The number that may be the file's index in its split.
        shard_count: The number after "-of-", or None.
    """

    stem: str
    base: str
    index_format: IndexFormat | None = None
    shard_index: int | None = None
    shard_count: int | None = None


def parse_shard_name(file_name: str, keyword: str) -> ShardName:
    stem = _UNIQUE_ID.sub("", mask_keyword(file_name.rpartition(".")[0], keyword))
    stem = _VARIANT_NUMBER.sub(r"\1\2#", stem)
    for index_format in IndexFormat:
        if matches := list(re.finditer(index_format.value, stem)):
            match = matches[-1]
            base = f"{stem[: match.start()]}/{stem[match.end() :]}"
            shard_count = int(match["count"]) if index_format is IndexFormat.WITH_COUNT else None
            return ShardName(stem, base, index_format, int(match["index"]), shard_count)
    return ShardName(stem, stem)


def are_shards(names: Collection[ShardName], in_split_directory: bool) -> bool:
    """Whether the numbers in `names`, which have one base, are shard indices and not years, sizes or the like."""
    formats, indices = {name.index_format for name in names}, {name.shard_index for name in names}
    if formats == {IndexFormat.AFTER_OTHER_WORD} and not in_split_directory:
        return indices == set(range(len(names)))
    return not formats <= {IndexFormat.BARE, IndexFormat.AFTER_OTHER_WORD} or bool(indices & {0, 1})


def check_shards(files: Sequence[Node], keyword: str) -> None:
    """Raise InputError if the indices in the names of `files` show a missing or a duplicate shard."""
    names = [parse_shard_name(file.name, keyword) for file in files]
    occurrences = Counter(name.shard_index for name in names if name.shard_index is not None)
    if not occurrences or not are_shards(names, in_split_directory=True):
        return
    shard_counts = {name.shard_count for name in names if name.shard_count is not None}
    if len(shard_counts) > 1:
        cause = f"is among shards of different exports, with the shard counts {sorted(shard_counts)}"
        raise checks.create_error(files[0], f"{cause}. Keep the files of one export.")
    # Without a count, files that differ in their unique ID may share an index: each append starts again at 0.
    may_repeat = not shard_counts and all(_UNIQUE_ID.search(file.name.lower()) for file in files)
    repeated_index, repetitions = occurrences.most_common(1)[0]
    if repetitions > 1 and not may_repeat:
        cause = f"is in a split with {repetitions} files for shard {repeated_index}"
        raise checks.create_error(files[0], f"{cause}. Keep the files of one export.")
    if shard_counts:
        shard_count = shard_counts.pop()
        first_index = 1 if max(occurrences) == shard_count and 0 not in occurrences else 0
        expected = range(first_index, first_index + shard_count)
    else:
        is_padded = any(name.index_format is IndexFormat.PADDED for name in names)
        first_index = 0 if 0 in occurrences or is_padded else 1
        expected = range(first_index, max(occurrences) + 1)
    if (missing := next((index for index in expected if index not in occurrences), None)) is not None:
        cause = f"is in a split that lacks shard {missing} of shards {expected[0]} to {expected[-1]}"
        raise checks.create_error(files[0], f"{cause}. Restore that file, or renumber the shards if none is missing.")
    if len(occurrences) > len(expected):
        raise checks.create_error(files[0], f"is one of {len(expected)} shards, but its split has {len(files)} files.")
