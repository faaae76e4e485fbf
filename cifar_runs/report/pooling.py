"""Group runs into rows, and resolve runs that have the same settings and seed."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from cifar_runs.experiments.cells import get_effective_value
from cifar_runs.experiments.definition import PublishedResult
from cifar_runs.protocol.settings import Settings
from cifar_runs.report.rows import Row
from cifar_runs.sweep.status import DataIdentity, RunStatus


class PooledRun(NamedTuple):
    """One run among the `PooledRuns`."""

    seed: int
    framework: str  # the framework that the sweep requested; empty for a run that belongs to no sweep
    run: RunStatus


class _Group(NamedTuple):
    framework: str  # the framework that actually trained the runs
    data: DataIdentity | None


def get_pooling_key(settings: Settings) -> Settings:
    """Equal for settings that differ only in the seed, or in options that do not affect the result."""
    sizes = {name: get_effective_value(settings, name) for name in ("train_size", "test_size")}
    return replace(settings, seed=0, eval_every=1, **sizes)


@dataclass
class PooledRuns:
    """The runs with one `pooling_key`, from all sweeps that include them."""

    settings: Settings
    published: PublishedResult | None = None
    as_published: bool = False
    grids: list[str] = field(default_factory=list)
    members: list[PooledRun] = field(default_factory=list)

    def build_rows(self, record_problem: Callable[[str], None]) -> list[Row]:
        """One row, unless the runs differ in their data or framework."""
        groups = self._group_members()
        rows = []
        for group, members in groups.items():
            by_seed: dict[int, dict[object, RunStatus]] = defaultdict(dict)
            for seed, _, run in members:
                by_seed[seed][run.path] = run
            runs = {
                seed: _resolve_duplicates(list(runs_by_path.values()), record_problem)
                for seed, runs_by_path in by_seed.items()
            }
            settings = next((replace(run.settings, seed=0) for run in runs.values() if run.settings), self.settings)
            row = Row(settings, *group, runs, self.published, self.as_published, self.grids)
            requested_frameworks = {member.framework for member in members} - {""}
            seeds_with_other_data = {
                member.seed
                for member in self.members
                if member.framework in requested_frameworks
                and member.run.data not in (None, group.data)
                and member.seed not in runs
            }
            if seeds_with_other_data:
                row.uncounted.append(f"{len(seeds_with_other_data)} with other data")
            rows.append(row)
        return rows

    def _group_members(self) -> dict[_Group, list[PooledRun]]:
        groups: dict[_Group, list[PooledRun]] = defaultdict(list)
        for framework in dict.fromkeys(member.framework for member in self.members):
            members = [member for member in self.members if member.framework == framework]
            framework_groups: dict[_Group, None] = {}  # an ordered set
            for member in (member for member in members if member.run.settings):
                group = _Group("+".join(sorted(member.run.frameworks)), member.run.data)
                groups[group].append(member)
                framework_groups[group] = None
            started_seeds = {member.seed for member in members if member.run.settings}
            for member in (member for member in members if not member.run.settings):
                if member.run.state == "unreadable":  # it may belong to any of these groups
                    candidates = list(framework_groups)
                elif member.seed in started_seeds:
                    continue
                else:
                    candidates = [group for group in framework_groups if group.framework == framework][:1] or list(
                        framework_groups
                    )
                for group in candidates or [_Group(framework, None)]:
                    groups[group].append(member)
        return groups


def _resolve_duplicates(runs: list[RunStatus], record_problem: Callable[[str], None]) -> RunStatus:
    """The run to count for one seed. Duplicates count once, and if their results conflict, none counts."""
    ended_runs = [run for run in runs if run.state in ("finished", "diverged")]
    if len({run.error for run in ended_runs}) > 1:
        outcomes = ", ".join(map(_describe_outcome, ended_runs))
        record_problem(f"One seed has different results: {outcomes}. None is counted. Move all but one elsewhere.")
        return replace(ended_runs[0], state="conflicting", error=None, epochs=0)
    counted_run = ended_runs[0] if ended_runs else max(runs, key=lambda run: run.epochs)
    for run in runs:
        if run is not counted_run and run.settings:
            record_problem(f"{run.path} repeats the seed and settings of {counted_run.path}, and is not counted again.")
    return counted_run


def _describe_outcome(run: RunStatus) -> str:
    outcome = "diverged" if run.error is None else f"{run.error:g}%"
    return f"{run.path} ({outcome})"
