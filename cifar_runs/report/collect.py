"""Find the runs, sweeps and parity checks in a directory, and group the runs into sections and rows."""

import contextlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from cifar_runs.common.errors import InputError
from cifar_runs.common.files import Record
from cifar_runs.common.option_values import OPTION_TABLES
from cifar_runs.data.releases import is_in_published_order
from cifar_runs.experiments.cells import get_effective_value
from cifar_runs.experiments.definition import Experiment
from cifar_runs.experiments.names import assign_labels, find_names, resolve_name
from cifar_runs.experiments.papers import find_published_result
from cifar_runs.protocol.settings import Settings
from cifar_runs.report.pooling import PooledRun, PooledRuns, get_pooling_key
from cifar_runs.report.rows import Row, assign_baselines, select_best_rows, truncate_digests
from cifar_runs.storage.run_directory import RunDirectory
from cifar_runs.sweep.records import PARITY_DIRECTORY, SWEEPS_DIRECTORY, Sweep, get_run_path, read_parity, read_sweep
from cifar_runs.sweep.status import RunStatus, parse_seed_from_name, read_run


@dataclass
class Section:
    """The rows of one experiment, or of the runs that belong to none."""

    name: str
    title: str
    source: str
    rows: list[Row]
    experiment: Experiment | None = None
    baseline_method: str = "vanilla"

    @property
    def user_labels(self) -> dict[str, str]:
        return self.experiment.labels if self.experiment else {}

    @property
    def baseline_label(self) -> str:
        labels = {row.settings.method: row.method_label for row in self.rows}
        label = labels.get(self.baseline_method, self.baseline_method)
        return "vanilla" if label == "Vanilla" else label  # it is used inside sentences


@dataclass
class Results:
    """The runs, parity checks and problems in a directory tree."""

    directory: Path
    sections: list[Section] = field(default_factory=list)
    runs: dict[Path, RunStatus] = field(default_factory=dict)
    parity: list[Record] = field(default_factory=list)
    problems: dict[str, None] = field(default_factory=dict)  # an ordered set

    def resolve_method(self, option: str, query: str) -> str:
        """The stored name of the method that `query` refers to. Raises InputError, which names `option`."""
        methods = dict.fromkeys(row.settings.method for section in self.sections for row in section.rows)
        labels = {key: label for section in self.sections for key, label in section.user_labels.items()}
        return resolve_name(option, query, methods, labels)

    def record_problem(self, text: str) -> None:
        """Record `text` with paths made relative to `directory`, so that a published report has no local paths."""
        self.problems[text.replace(f"{self.directory}{os.sep}", "")] = None


def collect_results(directory: Path, baseline: str | None = None) -> Results:
    """Read every run, sweep and parity check below `directory`. Raises InputError if there is no run.

    `baseline` names the method that gains are taken against, in each section that has it.
    """
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory.")
    results = Results(directory.absolute())
    by_experiment: dict[tuple[str, str], list[Sweep]] = defaultdict(list)
    for sweep in sorted(_scan_directory(results), key=lambda sweep: sweep.started):
        by_experiment[sweep.experiment.name, sweep.experiment.title].append(sweep)
    standalone_runs = dict(results.runs)
    for sweeps in by_experiment.values():
        results.sections.append(_build_experiment_section(results, sweeps, standalone_runs))
    if rows := _build_standalone_rows(results, list(standalone_runs.values())):
        title = "Other runs" if results.sections else "Runs"
        results.sections.append(Section("runs", title, "the MixFeat paper or the NCMN poster", rows))
    title_counts = Counter(section.title for section in results.sections)
    has_override = baseline is not None and results.sections
    baseline_override = results.resolve_method("--baseline", str(baseline)) if has_override else None
    for section in results.sections:
        _assign_row_labels(section)
        section.baseline_method = _choose_baseline_method(section, baseline_override, results)
        assign_baselines(section.rows, section.baseline_method)
        select_best_rows(section.rows)
        truncate_digests(section.rows)
        if title_counts[section.title] > 1:
            section.title += f" ({section.name})"
    for run in results.runs.values():
        _record_run_problems(results, run)
    if not results.sections:
        raise InputError(f"There are no runs to report in {directory}. {next(iter(results.problems), '')}".strip())
    return results


def _assign_row_labels(section: Section) -> None:
    method_labels = assign_labels({row.settings.method for row in section.rows}, section.user_labels)
    model_labels = assign_labels({row.settings.model for row in section.rows}, section.user_labels)
    for row in section.rows:
        row.method_label, row.model_label = method_labels[row.settings.method], model_labels[row.settings.model]


def _choose_baseline_method(section: Section, override: str | None, results: Results) -> str:
    methods = dict.fromkeys(row.settings.method for row in section.rows)
    if override is not None and override in methods:
        return override
    if not (baseline := section.experiment and section.experiment.baseline):
        return "vanilla"
    matches = find_names(baseline, methods) or [
        row.settings.method for row in section.rows if row.method_label == baseline
    ]
    if not matches:
        results.record_problem(f"{section.name} has no gains, because no command selected its baseline, {baseline}.")
    return matches[0] if matches else baseline


def _scan_directory(results: Results) -> Iterator[Sweep]:
    """Yield the sweeps, and add the runs and the parity checks to `results`."""
    visited = set()
    for parent, subdirectories, files in os.walk(results.directory, followlinks=True):
        path, stat_result = Path(parent), os.stat(parent)  # noqa: PTH116
        if (stat_result.st_dev, stat_result.st_ino) in visited:  # a symbolic link cycle
            subdirectories.clear()
            continue
        visited.add((stat_result.st_dev, stat_result.st_ino))
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        run = RunDirectory(path)
        if {run.config_path.name, run.log_path.name, run.checkpoint_path.name} & set(files):
            status = read_run(path)
            if status.settings or _is_damaged_run(run):
                results.runs[path] = status
        if path.name not in (SWEEPS_DIRECTORY, PARITY_DIRECTORY):
            continue
        for name in sorted(files):
            try:
                if name.endswith(".json") and not name.startswith(".") and name != run.config_path.name:
                    if path.name == SWEEPS_DIRECTORY:
                        yield read_sweep(path / name)
                    else:
                        results.parity.append(read_parity(path / name))
            except (InputError, OSError) as error:
                results.record_problem(str(error))


def _is_damaged_run(run: RunDirectory) -> bool:
    """Whether a directory without a valid config is a run. Other programs use the same file names."""
    files_exist = [path.exists() for path in (run.config_path, run.log_path, run.checkpoint_path)]
    if sum(files_exist) > 1 or parse_seed_from_name(run.path) is not None:
        return True
    with contextlib.suppress(InputError, OSError):
        return bool(run.read_log())
    return False


def _build_experiment_section(results: Results, sweeps: list[Sweep], standalone_runs: dict[Path, RunStatus]) -> Section:
    pools: dict[Settings, PooledRuns] = {}
    for sweep in sweeps:
        for cell in sweep.cells:
            pool = pools.setdefault(get_pooling_key(cell.settings), PooledRuns(cell.settings))
            pool.published = None if cell.published is None else sweep.experiment.published[cell.published]
            pool.as_published = cell.as_published
            pool.grids += cell.grids
            for settings in cell.runs:
                path = get_run_path(sweep.out, sweep.framework, settings)
                results.runs[path] = results.runs.get(path) or read_run(path)
                standalone_runs.pop(path, None)
                pool.members.append(PooledRun(settings.seed, sweep.framework, results.runs[path]))
    rows = [row for pool in pools.values() for row in pool.build_rows(results.record_problem)]
    latest_experiment = sweeps[-1].experiment
    return Section(latest_experiment.name, latest_experiment.title, latest_experiment.source, rows, latest_experiment)


def _build_standalone_rows(results: Results, runs: list[RunStatus]) -> list[Row]:
    pools: dict[Settings, PooledRuns] = {}
    known_settings = {replace(run.settings, seed=0) for run in runs if run.settings}
    unassigned_runs = []
    for run in runs:
        if settings := run.settings or _infer_settings_from_name(run.path, known_settings):
            pool = pools.setdefault(
                get_pooling_key(settings), PooledRuns(replace(settings, seed=0), find_published_result(settings))
            )
            pool.members.append(PooledRun(settings.seed, "", run))
        elif parse_seed_from_name(run.path) is None:  # it could belong to any row, so no row is known to be complete
            unassigned_runs.append(run)
    sorted_pools = sorted(pools.values(), key=lambda pool: _get_sort_key(pool.settings))
    rows = [row for pool in sorted_pools for row in pool.build_rows(results.record_problem)]
    for row in rows:
        full_train_size = get_effective_value(replace(row.settings, train_size=None), "train_size")
        uses_full_training_set = get_effective_value(row.settings, "train_size") == full_train_size
        row.as_published = (
            uses_full_training_set and not row.changed_settings and row.settings.epochs == row.paper_recipe.epochs
        )
        if unassigned_runs:
            row.uncounted.append(f"{len(unassigned_runs)} unreadable may belong here")
    return rows


def _infer_settings_from_name(path: Path, known_settings: set[Settings]) -> Settings | None:
    """The settings of a run without a valid config, if its directory name is that of another seed of a known run."""
    if (seed := parse_seed_from_name(path)) is None:
        return None
    candidates = (replace(settings, seed=seed) for settings in known_settings)
    return next((settings for settings in candidates if settings.name == path.name), None)


def _get_sort_key(settings: Settings) -> tuple[object, ...]:
    condition = (settings.dataset, settings.model, settings.label_noise, settings.train_size or 0, settings.epochs)
    options = (value or 0 for value in settings.method_settings.values())
    return (
        *condition,
        settings.method != "vanilla",
        settings.method,
        *options,
        *_get_option_sort_keys(settings),
        settings.lr,
    )


def _get_option_sort_keys(settings: Settings) -> Iterator[list[tuple[str, float, str]]]:
    for table in OPTION_TABLES:
        arguments = sorted(settings.get_arguments(table).items())
        yield [(name, value if isinstance(value, int | float) else 0, str(value)) for name, value in arguments]


def _record_run_problems(results: Results, run: RunStatus) -> None:
    if run.state == "unreadable":
        results.record_problem(run.error_message)
    elif run.state == "diverged":
        results.record_problem(f"{run.path} diverged: {run.error_message}")
    elif run.error_message:
        results.record_problem(f"{run.path} failed: {run.error_message}")
    if not (run.settings and run.data and run.data.test_subset == "first"):
        return
    if not is_in_published_order(run.settings.dataset, run.data.digest):
        results.record_problem(f"{run.path} tests on the first images of a reordered CIFAR, which may lack classes.")
