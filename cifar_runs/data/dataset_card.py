"""Read the YAML metadata of a Hugging Face dataset card: its configs, their files, row counts and class names."""

import io
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from cifar_runs.data import checks
from cifar_runs.data.tree import Node, get_natural_sort_key, list_entries

_MAX_CARD_LENGTH = 2**24
_MAX_GLOB_DEPTH = 8
_FRONT_MATTER = re.compile(r"\s*---[ \t]*(\n.*?)\n---", re.DOTALL)
_RELEVANT_KEY = re.compile(r"^(configs|dataset_info):", re.MULTILINE)


class CardConfig(NamedTuple):
    """One config (subset) of a dataset.

    Attributes:
        card: The file that declares it.
        name: Its `config_name`.
        is_default: Whether the `datasets` library loads it when no config is named.
        data_dir: The directory of its files, relative to the card's.
        patterns: The glob patterns of each split, relative to `data_dir`. Empty if the file names give the splits.
        row_counts: The number of rows of each split for which the card states it.
        class_names: The class names of each column for which the card states them.
    """

    card: Node
    name: str
    is_default: bool
    data_dir: str
    patterns: dict[str, list[str]]
    row_counts: dict[str, int]
    class_names: dict[str, list[str]]


def read_configs(directory: Node) -> list[CardConfig]:
    """The configs that README.md or .huggingface.yaml in `directory` declares. The latter's keys take precedence."""
    files = {node.name: node for node in directory.iterdir() if node.name in ("README.md", ".huggingface.yaml")}
    metadata: dict[str, Any] = {}
    for name in ("README.md", ".huggingface.yaml"):
        if name in files and (file_metadata := _read_metadata(files[name])):
            card, metadata = files[name], metadata | file_metadata
    if not metadata:
        return []
    with checks.wrap_decoder_errors(card, "a valid dataset card"):
        infos = {str(info.get("config_name", "default")): info for info in _as_list(metadata.get("dataset_info"))}
        # Old cards list only the names of their configs, which say nothing about files.
        configs = [config for config in _as_list(metadata.get("configs")) if isinstance(config, dict)]
        if not configs and len(infos) == 1:
            configs = [{"config_name": next(iter(infos))}]
        return [_parse_config(card, config, infos.get(str(config["config_name"]), {})) for config in configs]


def find_matching_nodes(directory: Node, pattern: str) -> list[Node]:
    """The files and directories that match `pattern`, in natural order. "**" matches any number of levels."""
    parts = [part for part in pattern.split("/") if part not in ("", ".")]
    matches = dict.fromkeys(_match_pattern_parts(directory, parts, _MAX_GLOB_DEPTH))
    return sorted(matches, key=lambda node: get_natural_sort_key(str(node)))


def _match_pattern_parts(node: Node, parts: list[str], remaining_depth: int) -> Iterator[Node]:
    if not parts:
        yield node
    elif remaining_depth and node.is_dir():
        if parts[0] == "**":
            yield from _match_pattern_parts(node, parts[1:] or ["*"], remaining_depth)
        for name, child in list_entries(node).items():
            if parts[0] == "**":
                yield from _match_pattern_parts(child, parts, remaining_depth - 1)
            elif fnmatchcase(name, parts[0]):
                yield from _match_pattern_parts(child, parts[1:], remaining_depth - 1)


def _read_metadata(file: Node) -> dict[str, Any]:
    """The YAML of `file`, or {} if it is an ordinary README or has none of the keys that are used."""
    if not file.is_file():
        return {}
    with file.open("rb") as stream:
        text = io.TextIOWrapper(stream, "utf-8-sig", "replace").read(_MAX_CARD_LENGTH)
    if file.name == "README.md":
        text = front_matter[1] if (front_matter := _FRONT_MATTER.match(text)) else ""
    if not _RELEVANT_KEY.search(text):
        return {}
    import yaml

    with checks.wrap_decoder_errors(file, "a valid dataset card"):
        try:
            return dict(yaml.safe_load(text))
        except yaml.MarkedYAMLError as error:
            cause = f"is not a valid dataset card: line {error.problem_mark.line + 1} is invalid YAML"
            raise checks.create_error(file, f"{cause} ({error.problem}).") from error


def _parse_config(card: Node, config: dict[str, Any], info: dict[str, Any]) -> CardConfig:
    name = str(config["config_name"])
    patterns: dict[str, list[str]] = {}
    for entry in _as_list(config.get("data_files")):
        split, paths = (entry.get("split"), entry.get("path")) if isinstance(entry, dict) else ("train", entry)
        if not split or not paths:
            raise checks.create_error(card, f"needs a `split` and a `path` in each of the `data_files` of {name}.")
        patterns.setdefault(str(split), []).extend(map(str, _as_list(paths)))
    row_counts = {
        str(split["name"]): int(split["num_examples"])
        for split in _as_list(info.get("splits"))
        if split.get("num_examples")
    }
    class_names = {}
    for feature in _as_list(config.get("features") or info.get("features")):
        match feature:
            case {"name": column, "dtype": {"class_label": {"names": dict(names)}}}:
                class_names[column] = [str(names[label]) for label in sorted(names, key=int)]
            case {"name": column, "dtype": {"class_label": {"names": list(names)}}}:
                class_names[column] = list(map(str, names))
    is_default = name == "default" or bool(config.get("default"))
    return CardConfig(card, name, is_default, str(config.get("data_dir") or ""), patterns, row_counts, class_names)


def _as_list(value: Any) -> list[Any]:
    """Cards may give a single item in place of a list of one."""
    return value if isinstance(value, list) else [] if value is None else [value]
