"""Default labels of methods and models, and lookup of the names that a user types. No framework is imported."""

import re
from collections.abc import Collection

from cifar_runs.common.errors import InputError
from cifar_runs.user.targets import is_target, strip_target_directory

_METHOD_LABELS = {
    "vanilla": "Vanilla",
    "mixfeat": "MixFeat",
    "input-mixfeat": "Input MixFeat",
    "iid-mixfeat": "i.i.d.-MixFeat",
    "1d-mixfeat": "1D-MixFeat",
    "inner-mixfeat": "Inner-MixFeat",
    "gaussian": "Gaussian noise",
    "mixup": "Mixup",
    "cutmix": "CutMix",
    "manifold-mixup": "Manifold Mixup",
    "shake-shake": "Shake-Shake",
    "shakedrop": "ShakeDrop",
    "swapout": "Swapout",
    "mn": "MN",
    "ncmn0": "NCMN-0",
    "ncmn1": "NCMN-1",
    "ncmn2": "NCMN-2",
}
_MODEL_LABELS = {  # pattern of a canonical name: its replacement
    r"resnet(\d+)": r"ResNet-\1",
    r"pyramidnet(\d+)": r"PyramidNet-\1",
    r"densenet(\d+)": r"DenseNet-\1",
    r"densenet-bc(\d+)": r"DenseNet-BC-\1",
    r"densenet-bc(\d+)-(\d+)": r"DenseNet-BC(\1, \2)",
    r"wrn-([\d.-]+)": r"WRN-\1",
    r"wrn-([\d.-]+)x2": r"WRN-\1×2",
    r"cnn-([\d.-]+)": r"CNN-\1",
}


def get_default_label(name: str) -> str:
    """The papers' spelling of a built-in method or model, or the class name of a user's."""
    if len(parts := _split_name(name)) > 1:
        return " + ".join(map(get_default_label, parts))
    if is_target(name):
        return name.rpartition(":")[2]
    for pattern, replacement in _MODEL_LABELS.items():
        if match := re.fullmatch(pattern, name):
            return match.expand(replacement)
    return _METHOD_LABELS.get(name, name)


def assign_labels(names: Collection[str], user_labels: dict[str, str]) -> dict[str, str]:
    """Map each of `names` to a distinct label. A combined method without an entry joins the labels of its parts."""
    parts = {part for name in names for part in _split_name(name)}
    explicit = {name: label for key, label in user_labels.items() for name in find_names(key, {*names, *parts})}
    labels = {
        name: explicit.get(name)
        or " + ".join(explicit.get(part) or get_default_label(part) for part in _split_name(name))
        for name in names
    }
    all_labels = list(labels.values())
    return {name: label if all_labels.count(label) == 1 else f"{label} ({name})" for name, label in labels.items()}


def find_names(query: str, names: Collection[str]) -> list[str]:
    """The elements of `names` that `query` refers to: by the stored name, else by any spelling, else by class name."""
    shortened_query = "+".join(
        strip_target_directory(part) if ":" in part else part for part in _split_name(query.strip())
    )
    if shortened_query in names:
        return [shortened_query]
    key = _normalize_name(shortened_query)
    return [name for name in names if key == _normalize_name(name)] or [
        name for name in names if key == _normalize_name(get_default_label(name))
    ]


def resolve_name(option: str, query: str, names: Collection[str], user_labels: dict[str, str]) -> str:
    """The one element of `names` that `query` is a name or the label of. Raises InputError, which names `option`."""
    labels = assign_labels(names, user_labels)
    matches = find_names(query, names) or [name for name in names if labels[name] == query.strip()]
    if len(matches) != 1:
        problem = "is ambiguous" if matches else "matches no run"
        raise InputError(f"{option} {query!r:.200} {problem}. Choose from: {', '.join(matches or names)}.")
    return matches[0]


def check_labels(user_labels: dict[str, str], names: Collection[str]) -> None:
    """Raise InputError unless each key of `user_labels` refers to a different one of `names`, or of their parts."""
    candidates = dict.fromkeys([*names, *(part for name in names for part in _split_name(name))])
    keys_by_name: dict[str, str] = {}
    for key in user_labels:
        name = resolve_name("The key of [labels]", key, candidates, {})
        if keys_by_name.setdefault(name, key) != key:
            raise InputError(f"The keys {keys_by_name[name]!r} and {key!r} of [labels] both refer to {name}.")


def _split_name(name: str) -> list[str]:
    """The parts of a combined method. A plus sign in the file name of a target does not separate parts."""
    parts: list[str] = []
    for text in name.split("+"):
        if parts and ":" not in parts[-1] and _normalize_name(parts[-1]) not in map(_normalize_name, _METHOD_LABELS):
            parts[-1] += f"+{text}"
        else:
            parts.append(text)
    return [part.strip() for part in parts]


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_(),-]", "", name.lower().replace("×", "x"))
