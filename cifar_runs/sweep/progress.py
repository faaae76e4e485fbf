"""The terminal output of a running sweep."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from cifar_runs.common.text import replace_control_characters
from cifar_runs.sweep.status import read_run
from cifar_runs.sweep.tasks import Job, Outcome, SweepConfig

_MAX_BARS = 12


class TerminalProgress:
    """Prints a line for each completed run and, on a terminal, shows an epoch progress bar for each active run."""

    def __init__(self, setup: SweepConfig) -> None:
        self.setup = setup
        self.console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
        )
        self.bars = Progress(*columns, console=self.console, transient=True, disable=not self.console.is_terminal)
        self.bars_by_job: dict[Job, TaskID] = {}
        self.outcome_counts: Counter[str] = Counter()
        self.pending_count = 0
        self.last_refresh_time = 0.0

    @contextlib.contextmanager
    def render_progress(self, run_count: int, pending_count: int) -> Iterator[None]:
        self.pending_count = pending_count
        self.print_message(f"{pending_count:,} of {run_count:,} runs to do, in {self.setup.output_directory}")
        self.overall_bar = self.bars.add_task("runs", total=pending_count)
        with self.bars:
            yield

    def print_message(self, text: str) -> None:
        self.console.print("\n".join(map(replace_control_characters, text.splitlines())))

    def on_job_end(self, job: Job, outcome: Outcome) -> None:
        self.outcome_counts[outcome.state] += 1
        self.bars.advance(self.overall_bar)
        result = f"{outcome.value:.2f}% test error" if outcome.state == "finished" else outcome.state
        reason = f". {outcome.message}" if outcome.state == "failed" else ""
        self.print_message(
            f"[{self.outcome_counts.total()}/{self.pending_count}] {job.settings.name}: {result}{reason}"
        )

    def update_active_jobs(self, jobs: list[Job]) -> None:
        if not self.console.is_terminal or time.monotonic() < self.last_refresh_time + 1:
            return
        self.last_refresh_time = time.monotonic()
        jobs = jobs[:_MAX_BARS]
        for job in self.bars_by_job.keys() - jobs:
            self.bars.remove_task(self.bars_by_job.pop(job))
        for job in jobs:
            if job not in self.bars_by_job:
                self.bars_by_job[job] = self.bars.add_task(job.settings.name, total=job.settings.epochs)
            self.bars.update(self.bars_by_job[job], completed=read_run(self.setup.get_run_path(job.settings)).epochs)
