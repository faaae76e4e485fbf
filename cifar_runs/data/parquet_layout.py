"""Find which Parquet files make up the training split and the test split.

As in Hugging Face's `datasets` library, a dataset card decides first, then data/SPLIT-00000-of-00001.parquet, then
keywords in directory and file names. The library concatenates all files with a keyword. Here only shards are
concatenated, since the folds of a cross-validation contain each other's test images.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from cifar_runs.common.errors import InputError
from cifar_runs.data import checks
from cifar_runs.data.dataset_card import CardConfig, find_matching_nodes, read_configs
from cifar_runs.data.releases import Release, find_named_release
from cifar_runs.data.shards import ShardName, are_shards, check_shards, parse_shard_name
from cifar_runs.data.splits import (
    KEYWORDS,
    TRAIN_KEYWORDS,
    SplitFiles,
    find_keyword,
    mask_keyword,
    parse_qualifiers,
    select_splits,
)
from cifar_runs.data.tree import Node, get_natural_sort_key, list_entries

SUFFIXES = (".parquet", ".pq")
_LIBRARY_SHARD = re.compile(r".+-[0-9]{5}-of-[0-9]{5}.*")
_MAX_CARD_DISTANCE = 4  # directory levels between a path and the card that lists it


class ParquetLayout(NamedTuple):
    """The selected splits, and the card's config if there is one."""

    train: SplitFiles | None
    test: SplitFiles | None
    config: CardConfig | None


def is_parquet_file(node: Node) -> bool:
    return node.name.lower().endswith(SUFFIXES) and not node.is_dir()


def has_training_split(directory: Node) -> bool:
    """Whether `directory` is the root of a Parquet dataset."""
    try:
        configs = read_configs(directory)
    except InputError:  # a malformed card matters only if there are Parquet files, and reading them reports it
        return any(map(is_parquet_file, find_matching_nodes(directory, "**")))
    if any(split.is_training for config in configs for split in _list_config_splits(directory, config)):
        return True
    splits = _list_splits(directory)
    # A lone directory such as training_logs/ is not evidence of a dataset.
    has_test_split = any(not split.is_training for split in splits)
    return any(
        split.is_training and (has_test_split or not split.qualifiers or split.files[0].parent == directory)
        for split in splits
    )


def find_layout(path: Node, release: Release | None) -> ParquetLayout:
    """The splits in the directory `path`, or the split that contains the file `path` and its counterpart.

    A file that no keyword or card assigns to a split is, with its other shards, a test split without a counterpart.
    """
    selected_file = None if path.is_dir() else path
    if card_match := _find_config(path, release):
        directory, config, splits = card_match
    else:
        directory, config = _find_root(path), None
        splits = _list_splits(directory, prefer_data_directory=selected_file is None)
    if selected_file and not any(selected_file in split.files for split in splits):
        siblings = list(filter(is_parquet_file, list_entries(path.parent).values()))
        splits = [split for split in _group_shards(siblings, "test") if selected_file in split.files]
    train, test = select_splits(directory, splits, selected_file)
    for split in filter(None, (train, test)):
        if config and config.patterns:
            _check_config_split(directory, config, split)
        else:
            check_shards(split.files, split.keyword)
    return ParquetLayout(train, test, config)


def _find_config(path: Node, release: Release | None) -> tuple[Node, CardConfig, list[SplitFiles]] | None:
    """The card's directory, the config to use and its splits, if a card in or above `path` lists files in `path`."""
    for directory in _list_ancestors(path):
        if not directory.is_dir():
            continue
        candidates = []
        with suppress(PermissionError):
            for config in read_configs(directory):
                splits = _list_config_splits(directory, config)
                if any(path in _list_ancestors(file) for split in splits for file in split.files):
                    candidates.append((directory, config, splits))
        named = [entry for entry in candidates if release and find_named_release(entry[1].name) is release]
        candidates = named or [entry for entry in candidates if entry[1].is_default] or candidates
        if len(candidates) > 1:
            names = ", ".join(config.name for _, config, _ in candidates[:12])
            cause = f"declares several configs ({names}) and no single default"
            advice = "Pass a directory or file that only one of them uses as --data."
            raise checks.create_error(candidates[0][1].card, f"{cause}. {advice}")
        if candidates:
            return candidates[0]
    return None


def _list_ancestors(node: Node) -> list[Node]:
    """`node` and the directories above it, nearest first."""
    ancestors = [node]
    while len(ancestors) <= _MAX_CARD_DISTANCE and ancestors[-1].parent != ancestors[-1]:
        if not isinstance(ancestors[-1], Path) and isinstance(ancestors[-1].parent, Path):
            break  # the root of an archive
        ancestors.append(ancestors[-1].parent)
    return ancestors


def _list_config_splits(card_directory: Node, config: CardConfig) -> list[SplitFiles]:
    """The splits of `config` that have a keyword and at least one Parquet file."""
    if not config.patterns:
        data_directories = [node for node in find_matching_nodes(card_directory, config.data_dir) if node.is_dir()]
        return _list_splits(data_directories[0]) if data_directories else []
    splits = []
    for name, patterns in config.patterns.items():
        if keyword := find_keyword(name):
            matches = (file for pattern in patterns for file in _find_parquet_files(card_directory, config, pattern))
            qualifiers = parse_qualifiers(mask_keyword(name, keyword))
            splits.append(SplitFiles(name, keyword, qualifiers, tuple(dict.fromkeys(matches)), is_declared=True))
    # A split without files stays in the list, so that it is reported as missing and not replaced by another.
    return splits if any(split.files for split in splits) else []


def _find_parquet_files(card_directory: Node, config: CardConfig, pattern: str) -> list[Node]:
    return list(filter(is_parquet_file, find_matching_nodes(card_directory, f"{config.data_dir}/{pattern}")))


def _check_config_split(card_directory: Node, config: CardConfig, split: SplitFiles) -> None:
    for pattern in config.patterns[split.name]:
        files = _find_parquet_files(card_directory, config, pattern)
        if not files:
            raise checks.create_error(
                config.card, f"lists {pattern} for the split {split.name}, but no Parquet file matches."
            )
        # A card may select some of the shards on purpose, by name or with a character range.
        if "*" in pattern and "[" not in pattern and not re.search("[0-9]-of-", pattern):
            for group in _group_shards(files, split.keyword, in_split_directory=True):
                check_shards(group.files, split.keyword)


def _find_root(path: Node) -> Node:
    """The directory that contains all splits of the dataset at `path`."""
    if path.is_dir():
        return path
    parent = path.parent
    is_split_name = parent.name.lower() in KEYWORDS or not find_keyword(path.name)
    return parent.parent if is_split_name and _list_split_directory(parent) else parent


def _list_splits(directory: Node, prefer_data_directory: bool = True) -> list[SplitFiles]:
    """Every split that the names in `directory` indicate."""
    children = list_entries(directory)
    if prefer_data_directory and (data_directory := children.get("data")) and data_directory.is_dir():
        shards = [node for name, node in list_entries(data_directory).items() if _LIBRARY_SHARD.fullmatch(name)]
        if splits := _list_file_splits(shards):
            return splits
    groups_by_directory = [_list_split_directory(node) for node in children.values() if node.is_dir()]
    # File names within a split's directory are arbitrary, unless they tell folds or versions apart.
    use_file_names = any(len(groups) > 1 for groups in groups_by_directory)
    splits = _list_file_splits(list(children.values()))
    for groups in groups_by_directory:
        for directory_split, group in groups:
            if use_file_names:
                name = f"{directory_split.name}/{group.name}"
                splits.append(replace(group, name=name, qualifiers=directory_split.qualifiers | group.qualifiers))
            else:
                splits.append(directory_split)
    return splits


def _list_file_splits(nodes: list[Node]) -> list[SplitFiles]:
    files_by_keyword = defaultdict(list)
    for file in filter(is_parquet_file, nodes):
        if keyword := find_keyword(file.name):
            files_by_keyword[keyword].append(file)
    return [split for keyword, files in files_by_keyword.items() for split in _group_shards(files, keyword)]


def _list_split_directory(directory: Node) -> list[tuple[SplitFiles, SplitFiles]]:
    """Each group of shards in a directory such as train/, named first after the directory, then after its files."""
    if not (keyword := find_keyword(directory.name)):
        return []
    try:
        files = list(filter(is_parquet_file, list_entries(directory).values()))
    except PermissionError:
        if directory.name.lower() in KEYWORDS:
            raise
        return []
    file_keywords = filter(None, (find_keyword(file.name) for file in files))
    if not files or len({keyword in TRAIN_KEYWORDS for keyword in file_keywords}) > 1:
        return []  # dev/train.parquet with dev/test.parquet is a whole dataset
    groups = _group_shards(
        list(filter(is_parquet_file, find_matching_nodes(directory, "**"))), keyword, in_split_directory=True
    )
    qualifiers = parse_qualifiers(mask_keyword(directory.name, keyword))
    return [(SplitFiles(directory.name, keyword, qualifiers, group.files, is_declared=True), group) for group in groups]


def _group_shards(files: list[Node], keyword: str, in_split_directory: bool = False) -> list[SplitFiles]:
    """Group files whose names differ only in their shard index."""
    groups: dict[object, dict[Node, ShardName]] = defaultdict(dict)
    for file in sorted(files, key=lambda file: get_natural_sort_key(file.name)):
        name = parse_shard_name(file.name, keyword)
        extension = file.name.rpartition(".")[2]
        groups[file.parent, parse_qualifiers(name.base), name.shard_index is None, extension][file] = name
    return [split for group in groups.values() for split in _create_splits(group, keyword, in_split_directory)]


def _create_splits(group: dict[Node, ShardName], keyword: str, in_split_directory: bool) -> Iterator[SplitFiles]:
    first_file, first_name = next(iter(group.items()))
    if are_shards(group.values(), in_split_directory):
        qualifiers = parse_qualifiers(first_name.base)
        yield SplitFiles(first_file.name, keyword, qualifiers, tuple(group), first_name.shard_count is not None)
    else:
        for file, name in group.items():
            yield SplitFiles(file.name, keyword, parse_qualifiers(name.stem), (file,), is_declared=False)
