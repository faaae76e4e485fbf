"""Format the settings of rows: those that distinguish them, and those that they share."""

from collections import defaultdict
from collections.abc import Collection
from decimal import Decimal

from cifar_runs.common.option_values import format_option_value, split_option_key
from cifar_runs.data.releases import RELEASES
from cifar_runs.experiments.cells import CIFAR_SIZES, METHOD_OPTIONS, get_effective_value
from cifar_runs.experiments.definition import SETTING_TYPES
from cifar_runs.protocol.settings import HASH_SETTINGS
from cifar_runs.report.rows import Row

# A column's heading, and the phrase for its value in a legend or a sentence.
FIELDS = {
    "dataset": ("Data", "{}"),
    "digest": ("Data hash", "data {}"),
    "model": ("Model", "{}"),
    "model_sha256": ("Model's file", "model file {}"),
    "init_from": ("First weights", "first weights from {}"),
    "init_sha256": ("Weights' hash", "weights {}"),
    "protocol": ("Protocol", "{} protocol"),
    "label_noise": ("Wrong labels", "{} wrong labels"),
    "train_size": ("Training images", "{} training images"),
    "validation_size": ("Validation images", "{} validation images"),
    "test_size": ("Test images", "{} test images"),
    "test_subset": ("Test subset", "{} test subset"),
    "image_size": ("Image size", "image size {}"),
    "normalization": ("Normalisation", "{} normalisation"),
    "augment": ("Augmentation", "augment {}"),
    "epochs": ("Epochs", "{} epochs"),
    "eval_every": ("Tested every", "tested every {} epochs"),
    "batch_size": ("Batch", "batch {}"),
    "lr": ("Learning rate", "learning rate {}"),
    "weight_decay": ("Weight decay", "weight decay {}"),
    "method": ("Method", "{}"),
    "method_sha256": ("Method's file", "method file {}"),
    "mixup_sha256": ("Mixup's file", "mixup file {}"),
    "sigma": ("σ", "σ = {}"),
    "alpha": ("α", "α = {}"),
    "location": ("Location", "location {}"),
    "precision": ("Precision", "{}"),
    "framework": ("Framework", "{}"),
}
# Any other setting is shown under its own name, so that rows with different settings always have different labels.
FIELDS |= {
    name: (name.replace("_", " ").capitalize(), f"{name.replace('_', ' ')} {{}}")
    for name in SETTING_TYPES
    if name not in FIELDS
}
METHOD_HASH_FIELDS = ("method_sha256", "mixup_sha256")
METHOD_FIELDS = (*METHOD_OPTIONS, "method_options")  # the hyperparameters that belong to a method
_OPTION_POSITIONS = {"model_sha256": "model_options", "location": "method_options"}  # the table that follows a field
_HASH_LENGTH = 12  # as in the name of a run's copy of the code
# A key is shown only if it differs between rows that have the same value of its parent field.
_PARENT_FIELDS = {
    **dict.fromkeys((*METHOD_FIELDS, *METHOD_HASH_FIELDS), "method"),
    **dict.fromkeys(("digest", "test_subset", "augment"), "dataset"),
    **dict.fromkeys(("model_sha256", "model_options"), "model"),
    "init_sha256": "init_from",
}
_RECIPE_FIELDS = ("epochs", "batch_size", "lr", "weight_decay")


def list_fields(rows: list[Row]) -> list[str]:
    """`FIELDS`, and a key such as "method_options.rate" for each constructor argument that one of `rows` sets."""
    names = []
    for name in FIELDS:
        names.append(name)
        if table := _OPTION_POSITIONS.get(name):
            names += sorted({f"{table}.{argument}" for row in rows for argument in getattr(row.settings, table)})
    return names


def is_field_in(name: str, names: Collection[str]) -> bool:
    """Whether `names` has the field `name` or, for a constructor argument, its table."""
    return name in names or name.partition(".")[0] in names


def get_heading(name: str) -> str:
    if option_key := split_option_key(name):
        table, argument = option_key
        return f"model {argument}" if table == "model_options" else argument
    return FIELDS[name][0]


def format_field(row: Row, name: str) -> str:
    """A row's value of the field `name`, as a table shows it. It is empty where the field does not apply."""
    if option_key := split_option_key(name):
        arguments, argument = row.settings.get_arguments(option_key[0]), option_key[1]
        return (format_option_value(arguments[argument]) or '""') if argument in arguments else ""
    if name == "framework":
        return row.framework.replace("torch", "PyTorch").replace("chainer", "Chainer")
    if name in ("method", "model"):
        return row.method_label if name == "method" else row.model_label
    if name == "protocol":
        return {"mixfeat": "MixFeat", "ncmn": "NCMN"}[row.settings.protocol]
    if name == "digest":
        return row.short_digest
    if name in HASH_SETTINGS:
        return (getattr(row.settings, name) or "")[:_HASH_LENGTH]
    if name == "train_size" and row.settings.validation_size and row.settings.train_size is None:
        return "all other"
    if name == "test_subset":
        return (row.data and row.data.test_subset) or ""
    if name == "eval_every":
        intervals = {run.settings.eval_every for run in row.runs.values() if run.settings} or {row.settings.eval_every}
        return " or ".join(f"{interval:,}" for interval in sorted(intervals))
    if (
        name in CIFAR_SIZES
        and getattr(row.settings, name) is None
        and getattr(row.condition, name) != CIFAR_SIZES[name]
    ):
        return "all"  # a copy of CIFAR may differ in size from the official dataset
    match value := get_effective_value(row.settings, name):
        case None:
            return "all" if name in CIFAR_SIZES else ""
        case str():
            return RELEASES[value].title if name == "dataset" and value in RELEASES else value
        case _ if name == "label_noise":
            return f"{Decimal(repr(value)).scaleb(2).normalize():f}%"
        case _:
            return f"{value:,.10g}" if float(f"{value:.10g}") == value else repr(value)


def describe_fields(row: Row, names: Collection[str]) -> str:
    """The row's values of the fields `names` as text, such as "CIFAR-10, 80 epochs"."""
    return ", ".join(_format_phrase(name, text) for name in names if (text := format_field(row, name)))


def _format_phrase(name: str, text: str) -> str:
    if split_option_key(name):
        return f"{get_heading(name)} = {text}"
    return "1 epoch" if (name, text) == ("epochs", "1") else FIELDS[name][1].format(text)


def find_differing_fields(rows: list[Row], ignore: Collection[str] = ()) -> list[str]:
    """The fields that distinguish `rows`, except those whose value is determined by the model or the method."""
    return [name for name in list_fields(rows) if not is_field_in(name, ignore) and _has_different_values(rows, name)]


def describe_shared_settings(rows: list[Row], ignore: Collection[str] = ()) -> str:
    """The settings that all `rows` share, as text for a caption."""
    first_row = rows[0]
    is_default = {
        "label_noise": not first_row.settings.label_noise,
        "normalization": first_row.settings.normalization == "dataset",
        "eval_every": format_field(first_row, "eval_every") == "1",
        "augment": first_row.settings.augment == "flip-crop" and first_row.settings.dataset != "custom",
    }
    omitted = {*ignore, *METHOD_OPTIONS, *HASH_SETTINGS, "digest", "test_subset", "method"}
    omitted |= {name for name, applies in is_default.items() if applies}
    names = [name for name in FIELDS if name not in omitted and len({format_field(row, name) for row in rows}) == 1]
    constant_fields = [
        name for name in list_fields(rows) if not is_field_in(name, ignore) and not _has_different_values(rows, name)
    ]
    phrases = [describe_fields(first_row, names)]
    for owner, owned_fields in (("model", ("model_options",)), ("method", METHOD_FIELDS)):
        options = [name for name in constant_fields if is_field_in(name, owned_fields)]
        texts_by_label = {format_field(row, owner): describe_fields(row, options) for row in rows}
        phrases += [f"{label}: {text}" for label, text in texts_by_label.items() if text]
    return f"Setup: {'; '.join(phrases)}"


def find_common_marks(rows: list[Row]) -> list[str]:
    """The marks, such as "shortened", that every row has."""
    return [mark for mark in rows[0].marks if all(mark in row.marks for row in rows)]


def format_banner(rows: list[Row]) -> str:
    """The sentence above a table that gives the marks of all its rows."""
    return f"All runs: {', '.join(marks)}." if (marks := find_common_marks(rows)) else ""


def _has_different_values(rows: list[Row], name: str) -> bool:
    if name in _RECIPE_FIELDS and all(getattr(row.settings, name) == getattr(row.paper_recipe, name) for row in rows):
        return False
    texts_by_parent = defaultdict(set)
    for row in rows:
        text, parent_field = format_field(row, name), _PARENT_FIELDS.get(name.partition(".")[0])
        if text or parent_field != "dataset":
            texts_by_parent[parent_field and getattr(row.settings, parent_field)].add(text)
    return any(len(values) > 1 for values in texts_by_parent.values())
