"""A report row: the runs that differ only in their seed, with their statistics, marks and verdict."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import MISSING, dataclass, field, fields, replace
from functools import cached_property
from itertools import count
from statistics import fmean
from typing import Any

from cifar_runs.analyses.statistics import Difference, Mean, compute_difference, compute_mean, compute_welch_difference
from cifar_runs.common.option_values import NO_OPTIONS, OPTION_TABLES
from cifar_runs.common.text import format_plural
from cifar_runs.data.releases import RELEASES
from cifar_runs.experiments.cells import CIFAR_SIZES, METHOD_OPTIONS, get_effective_value
from cifar_runs.experiments.definition import PublishedResult
from cifar_runs.protocol.recipes import Recipe, get_recipe
from cifar_runs.protocol.settings import HASH_SETTINGS, Settings, clear_method, get_default_augmentation
from cifar_runs.sweep.status import DataIdentity, RunStatus

_CLEARED_HYPERPARAMETERS: dict[str, Any] = {
    **dict.fromkeys(METHOD_OPTIONS),
    **dict.fromkeys(("lr", "weight_decay", "batch_size"), 0),
    **dict.fromkeys(OPTION_TABLES, NO_OPTIONS),
}
HYPERPARAMETERS = tuple(_CLEARED_HYPERPARAMETERS)  # the settings that the pick by validation error covers
_MARK_BY_SETTING = {
    "normalization": "ImageNet normalisation",
    "validation_size": "validation split",
    "init_from": "from another run's weights",
}


@dataclass(eq=False)
class Row:
    settings: Settings  # with seed 0
    framework: str  # "chainer+torch" for runs that were continued in the other one
    data: DataIdentity | None  # None while no run has started
    runs: dict[int, RunStatus]  # by seed
    published: PublishedResult | None = None
    as_published: bool = False
    grids: list[str] = field(default_factory=list)
    uncounted: list[str] = field(default_factory=list)  # notes on other runs that may belong to this row
    baseline: "Row | None" = None
    method_label: str = ""
    model_label: str = ""
    short_digest: str = ""
    picked: bool = False  # has the lowest validation error of its method's settings

    @property
    def digest(self) -> str | None:
        return self.data.digest if self.data else None

    @property
    def method_key(self) -> tuple[object, ...]:
        """Equal for rows with the same method. An edit of a user's code makes another method."""
        return self.settings.method, self.settings.method_sha256, self.settings.mixup_sha256

    @property
    def condition(self) -> Settings:
        """The settings that affect the result. They are equal for rows that may be compared seed by seed."""
        sizes = (self.data.train_size, self.data.test_size) if self.data else (None, None)
        return replace(
            self.settings,
            eval_every=1,
            train_size=sizes[0] or get_effective_value(self.settings, "train_size"),
            test_size=sizes[1] or get_effective_value(self.settings, "test_size"),
        )

    @cached_property
    def errors(self) -> dict[int, float]:
        return {seed: run.error for seed, run in sorted(self.runs.items()) if run.error is not None}

    @cached_property
    def mean(self) -> Mean | None:
        return compute_mean(self.errors.values()) if self.errors else None

    @cached_property
    def validation(self) -> Mean | None:
        errors = [self.runs[seed].validation for seed in self.errors]
        return compute_mean([result.error for result in errors if result]) if any(errors) else None

    @property
    def validation_rank(self) -> tuple[float, ...]:
        """The mean validation error, then the mean validation loss to break ties."""
        results = [run.validation for run in self.runs.values() if run.validation]
        return tuple(round(fmean(values), 9) for values in zip(*results, strict=True))

    @cached_property
    def paper_recipe(self) -> Recipe:
        return get_recipe(self.settings.protocol, self.settings.model, self.settings.method, self.settings.dataset)

    @cached_property
    def relative_length(self) -> float:
        """Training images times epochs, relative to the paper's. It is 0 for a subset of a non-CIFAR dataset."""
        train_fraction = 1.0
        if (size := self.settings.train_size) is not None:
            train_fraction = size / CIFAR_SIZES["train_size"] if self.settings.dataset in RELEASES else 0
        return train_fraction * self.settings.epochs / self.paper_recipe.epochs

    @property
    def shortened(self) -> bool:
        full_test_size = get_effective_value(replace(self.settings, test_size=None), "test_size")
        has_partial_test_set = get_effective_value(self.settings, "test_size") != full_test_size
        return self.relative_length < 0.995 or has_partial_test_set  # the margin allows for rounded epoch counts

    @property
    def unofficial(self) -> bool:
        return self.settings.dataset not in RELEASES or any(run.official is False for run in self.runs.values())

    @cached_property
    def changed_settings(self) -> list[str]:
        """The names of the training settings, other than its length, that differ from the paper's."""
        recipe_values = {name: getattr(self.paper_recipe, name) for name in ("batch_size", "lr", "weight_decay")}
        # For the optional settings, the default is the paper's value.
        optional_fields = [option for option in fields(Settings) if option.default is not MISSING and option.compare]
        recipe_values |= {option.name: option.default for option in optional_fields}
        recipe_values["augment"] = get_default_augmentation(self.settings.dataset)
        return [
            name
            for name, value in recipe_values.items()
            if getattr(self.settings, name) != value and name not in (*HASH_SETTINGS, *OPTION_TABLES)
        ]

    @cached_property
    def marks(self) -> list[str]:
        """The deviations from the paper's protocol, which are shown wherever this row's numbers appear."""
        marks = {
            "shortened": self.shortened,
            "lengthened": self.relative_length > 1.005 and not self.shortened,
            "not the official data": self.unofficial,
            **{_MARK_BY_SETTING.get(name, f"own {name.replace('_', ' ')}"): True for name in self.changed_settings},
            self.settings.precision: self.settings.precision != "fp32",
            "mixed frameworks": "+" in self.framework,
        }
        return [mark for mark, applies in marks.items() if applies] + self._describe_overlap()

    @property
    def has_unchecked_source(self) -> bool:
        """Whether a run started from weights whose training images are unknown."""
        started = (run for run in self.runs.values() if run.settings and run.settings.init_from)
        return any(not (run.overlap and run.overlap.complete) for run in started)

    @property
    def may_leak_validation(self) -> bool:
        """Whether a source run may have trained on the validation split, whose error must then not rank this row."""
        leaks = (run.overlap.leaked_validation for run in self.runs.values() if run.overlap)
        return self.has_unchecked_source or any(leaks)

    def _describe_overlap(self) -> list[str]:
        marks = []
        for split in ("test", "validation"):
            counts = {getattr(run.overlap, split) for run in self.runs.values() if run.overlap}
            if largest := max(counts, default=0):
                prefix = "up to " if len(counts) > 1 else ""
                marks.append(f"trained on {prefix}{largest} {split} {format_plural('image', largest)}")
        return [*marks, "source's training images unknown"] if self.has_unchecked_source else marks

    @property
    def missing(self) -> list[str]:
        """The runs that are not in the mean, by their state."""
        counts = Counter(run.state for run in self.runs.values() if run.error is None)
        return [f"{number} {state}" for state, number in counts.items()] + self.uncounted

    @property
    def has_ended(self) -> bool:
        return all(run.state in ("finished", "diverged") for run in self.runs.values())

    @cached_property
    def gain(self) -> Difference | None:
        return compute_gain(self.baseline, self)

    @property
    def published_gain(self) -> float | None:
        if self.published and self.baseline and self.baseline.published:
            return self.baseline.published.error - self.published.error
        return None

    @cached_property
    def difference_from_paper(self) -> Difference | None:
        """This row's error minus the paper's, or None unless its runs are complete and have the paper's settings."""
        if not self.published or not self.mean or self._find_incomparability_reason():
            return None
        return compute_welch_difference(
            self.mean, Mean(self.published.error, self.published.standard_error, self.published.runs or 1)
        )

    @property
    def verdict(self) -> str:
        if not self.published or not self.mean:
            return ""
        if not self.difference_from_paper:
            return f"none: {self._find_incomparability_reason()}"
        if not (interval := self.difference_from_paper.interval):
            return "none: " + (
                "one run" if self.published.standard_error is not None else "no published standard error"
            )
        low, high = interval
        if high < 0:
            return "lower error"
        return "higher error" if low > 0 else "consistent"

    def _find_incomparability_reason(self) -> str | None:
        reasons = {
            "shortened": self.shortened,
            "not the official data": self.unofficial,
            "other settings": not self.as_published,
            "runs are missing": bool(self.missing),
        }
        return next((reason for reason, applies in reasons.items() if applies), None)


def compute_gain(baseline: Row | None, row: Row) -> Difference | None:
    """The error of `baseline` minus that of `row`. Higher is better."""
    return compute_difference(baseline.errors, row.errors) if baseline and baseline.errors and row.errors else None


def assign_baselines(rows: list[Row], baseline_method: str) -> None:
    """Set each row's `baseline` to the row of `baseline_method` with the same framework, data and other settings.

    Among several such rows, the validation error decides. If it cannot, the row gets no baseline.
    """
    candidates = defaultdict(list)
    for row in (row for row in rows if row.settings.method == baseline_method):
        for key in _iter_baseline_keys(row):
            candidates[key].append(row)
    # A setting whose runs have not started has no data, so it is in no group of candidates above.
    pending = {clear_method(row.settings) for row in rows if row.settings.method == baseline_method and not row.data}
    baselines = {
        key: None if clear_method(group[0].settings) in pending else _select_row(group)
        for key, group in candidates.items()
    }
    for row in (row for row in rows if row.settings.method != baseline_method):
        row.baseline = next((baselines[key] for key in _iter_baseline_keys(row) if key in baselines), None)


def _iter_baseline_keys(row: Row) -> Iterator[tuple[object, ...]]:
    settings = clear_method(row.condition)
    yield settings, row.framework, get_data_key(row)
    # NCMN's protocol gives each method its own learning rate and decay, so those need not match the baseline's.
    recipe_values = {name: -1.0 for name in ("lr", "weight_decay") if name not in row.changed_settings}
    yield replace(settings, **recipe_values), row.framework, get_data_key(row), "by protocol"  # type: ignore[arg-type]


def select_best_rows(rows: list[Row]) -> None:
    """Set `picked` on the best of each group of rows that differ only in hyperparameters, once all its runs ended."""
    tuning_groups = defaultdict(list)
    for row in rows:
        tuning_groups[clear_hyperparameters(row.settings), row.framework].append(row)
    for group_rows in tuning_groups.values():
        if len(group_rows) > 1 and (best_row := _select_row(group_rows)):
            best_row.picked = True


def _select_row(rows: list[Row]) -> Row | None:
    """The only one of `rows`, or the one with the lowest validation error. None if they cannot be ranked."""
    if len(rows) == 1:
        return rows[0]
    can_rank = all(row.settings.validation_size and row.has_ended and not row.may_leak_validation for row in rows)
    if not can_rank or len({(get_validation_key(row), row.method_key) for row in rows}) > 1:
        return None
    return min((row for row in rows if not row.missing), key=lambda row: row.validation_rank, default=None)


def clear_hyperparameters(settings: Settings) -> Settings:
    """A value that is equal for settings that differ only in what the pick by validation error covers."""
    sizes = {name: get_effective_value(settings, name) for name in CIFAR_SIZES}
    return replace(settings, eval_every=1, **_CLEARED_HYPERPARAMETERS, **sizes)


def get_validation_key(row: Row) -> tuple[object, ...]:
    """Equal for rows whose validation errors can be compared."""
    return row.digest, row.settings.validation_size, row.data and row.data.validation_sha256


def pair_frameworks(rows: list[Row]) -> list[tuple[Row, Row]]:
    """The (Chainer, PyTorch) pairs of rows that have finished runs with the same settings and data."""
    ports = {(row.condition, get_data_key(row)): row for row in rows if row.framework == "torch" and row.errors}
    references = {(row.condition, get_data_key(row)): row for row in rows if row.framework == "chainer" and row.errors}
    return [(row, ports[key]) for key, row in references.items() if key in ports]


def truncate_digests(rows: list[Row]) -> None:
    """Set each row's `short_digest` to the shortest distinguishing prefix of its digest, of at least 8 characters."""
    digests = {row.digest or "" for row in rows}
    length = next(length for length in count(8) if len({digest[:length] for digest in digests}) == len(digests))
    for row in rows:
        row.short_digest = (row.digest or "")[:length]


def get_data_key(row: Row) -> tuple[object, ...]:
    """The values that determine a row's images, besides its `condition`."""
    return (row.data.digest, row.data.test_subset == "first", row.data.validation_sha256) if row.data else ()
