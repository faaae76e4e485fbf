"""Select the rows of the comparison table: each method at its picked setting. Test errors never select a setting."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from cifar_runs.analyses.statistics import Difference
from cifar_runs.protocol.settings import clear_method
from cifar_runs.report.rows import Row, clear_hyperparameters, compute_gain, get_data_key


class Entry(NamedTuple):
    """A line of the comparison table."""

    row: Row
    baseline: Row | None
    is_selected: bool  # it is its method's picked or only setting
    is_best: bool

    @property
    def gain(self) -> Difference | None:
        return compute_gain(self.baseline, self.row)


def select_entries(rows: list[Row], baseline_method: str) -> list[list[Entry]]:
    """The entries of each group of rows that differ only in the method and in hyperparameters.

    A method with several settings and no pick has an entry for each. No entry of its group is then the best, because
    the lowest test error would select a setting.
    """
    return [_select_group_entries(group, baseline_method) for group in _group_by_condition(rows)]


def _group_by_condition(rows: list[Row]) -> Iterator[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[clear_method(clear_hyperparameters(row.settings)), row.framework].append(row)
    for group in groups.values():
        # A row whose runs have not started has no data yet, and may get any.
        for data_key in dict.fromkeys(get_data_key(row) for row in group if row.data) or [()]:
            yield [row for row in group if get_data_key(row) in (data_key, ())]


def _select_group_entries(rows: list[Row], baseline_method: str) -> list[Entry]:
    rows_by_method = defaultdict(list)
    for row in rows:
        rows_by_method[row.method_key].append(row)
    candidates = [[row for row in group if row.picked] or group for group in rows_by_method.values()]
    selected_rows = [group[0] for group in candidates if len(group) == 1]
    listed_rows = [row for group in candidates for row in group]
    baselines = [row for row in listed_rows if row.settings.method == baseline_method]
    errors = {row: round(row.mean.value, 2) for row in selected_rows if row.mean and not row.missing}
    is_final = listed_rows == selected_rows and all(row.has_ended for row in listed_rows)
    best_rows = [row for row in errors if errors[row] == min(errors.values())] if is_final and len(errors) > 1 else []

    def find_baseline(row: Row) -> Row | None:
        if row in baselines:
            return None
        return baselines[0] if len(baselines) == 1 and row in selected_rows else row.baseline

    return [Entry(row, find_baseline(row), row in selected_rows, row in best_rows) for row in listed_rows]
