"""Plans and executes a sweep: finds the pending runs, chooses the devices, and validates the device checks."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from safetensors import SafetensorError, safe_open

from cifar_runs.common.errors import InputError
from cifar_runs.data import load_dataset
from cifar_runs.data.releases import RELEASES
from cifar_runs.experiments.cells import Cell
from cifar_runs.experiments.definition import Experiment
from cifar_runs.experiments.plan import Selection, plan_cells
from cifar_runs.protocol.recipes import is_of_family
from cifar_runs.protocol.settings import Settings
from cifar_runs.storage.inputs import match_stored_hashes
from cifar_runs.storage.run_directory import RunDirectory
from cifar_runs.sweep.cluster import open_dask_pool
from cifar_runs.sweep.driver import Driver, Pool
from cifar_runs.sweep.local import SMALL_RUNS_PER_GPU, choose_runs_per_gpu, list_local_devices, open_local_pool
from cifar_runs.sweep.progress import TerminalProgress
from cifar_runs.sweep.records import SWEEPS_DIRECTORY, Sweep, list_stored_runs, write_parity, write_sweep
from cifar_runs.sweep.status import RunStatus, read_run
from cifar_runs.sweep.tasks import Job, Outcome, SweepConfig
from cifar_runs.training.flipping import KEEPS_FLIPS_NOTICE, get_unrecognized_data_notice, should_keep_flips


class ParityError(Exception):
    """A device check did not show that the two frameworks agree."""


@dataclass(frozen=True)
class ExecutionOptions:
    """The options that choose a sweep's devices and concurrency."""

    device: str = "auto"
    jobs: int | None = None  # on the CPU
    runs_per_gpu: int | None = None
    scheduler: str | None = None


@dataclass(frozen=True)
class Workload:
    """The distinct runs of some experiments, and the status of each."""

    setup: SweepConfig
    sweeps: list[Sweep]
    execution_options: ExecutionOptions
    devices: list[str]  # local devices; empty with a Dask scheduler
    runs_per_device: int
    runs: dict[Job, RunStatus]

    @property
    def pending(self) -> list[Job]:
        return [job for job, run in self.runs.items() if not _is_done(job, run)]


def plan_sweep(
    setup: SweepConfig, experiment: Experiment, selection: Selection, print_message: Callable[[str], None]
) -> Sweep:
    """Select the runs of one experiment. A resumed sweep keeps the augmentation that it started with."""
    cells = plan_cells(experiment, selection, setup.framework)
    has_global_augment = "augment" in selection.changes or "augment" in experiment.settings
    grid_has_augment = ["augment" in grid.axes for grid in experiment.grids]
    notices = {}
    if setup.data and not has_global_augment:
        names = sorted({cell.settings.dataset for cell in cells} & RELEASES.keys())
        notices = {
            name: notice for name in names if (notice := get_unrecognized_data_notice(load_dataset(name, setup.data)))
        }
    if notices:
        crop_selection = replace(selection, default_augmentations=dict.fromkeys(notices, "crop"))
        cells = plan_cells(experiment, crop_selection, setup.framework)
    if not (has_global_augment or any(grid_has_augment)) and should_keep_flips(
        (cell.settings for cell in cells), list_stored_runs(setup.output_directory)
    ):
        print_message(KEEPS_FLIPS_NOTICE)
        flip_selection = replace(selection, changes=selection.changes | {"augment": "flip-crop"})
        cells = plan_cells(experiment, flip_selection, setup.framework)
    elif not all(grid_has_augment):
        for notice in notices.values():
            print_message(notice)
    cells = [_match_stored_cell(setup, cell) for cell in cells]
    return Sweep(setup.output_directory, experiment, setup.framework, cells)


def _match_stored_cell(setup: SweepConfig, cell: Cell) -> Cell:
    """The cell, with the hashes of its stored runs if an earlier release hashed the user's code differently."""

    def get_run_paths(settings: Settings) -> list[Path]:
        return [setup.get_run_path(run) for run in replace(cell, settings=settings).runs]

    return replace(cell, settings=match_stored_hashes(cell.settings, setup.framework, get_run_paths))


def build_workload(setup: SweepConfig, sweeps: list[Sweep], execution_options: ExecutionOptions) -> Workload:
    """Gather the runs of `sweeps`, each once, and read their status."""
    if execution_options.scheduler and (execution_options.jobs or execution_options.runs_per_gpu):
        raise InputError("With --scheduler each Dask worker takes one run, so --jobs and --runs-per-gpu do not apply.")
    needs_correlation: dict[Settings, bool] = {}
    for sweep in sweeps:
        for settings in (settings for cell in sweep.cells for settings in cell.runs):
            needs_correlation[settings] = needs_correlation.get(settings, False) or sweep.experiment.correlation
    if setup.data and all(settings.dataset == "synthetic" for settings in needs_correlation):
        raise InputError("The synthetic set is generated and reads no files. Leave out --data.")

    devices: list[str] = []
    runs_per_device: int | None = 1
    if not execution_options.scheduler:
        for precision in {settings.precision for settings in needs_correlation}:
            devices = list_local_devices(setup.framework, execution_options.device, precision)
        runs_per_device = (execution_options.jobs or 1) if devices == ["cpu"] else execution_options.runs_per_gpu
    # Ordered by seed, so that an unfinished sweep already fills the whole table.
    jobs = [
        Job(settings, needs_correlation[settings], runs_per_device or choose_runs_per_gpu(settings, setup.framework))
        for settings in sorted(needs_correlation, key=lambda settings: settings.seed)
    ]
    runs = {job: read_run(setup.get_run_path(job.settings)) for job in jobs}
    return Workload(setup, sweeps, execution_options, devices, runs_per_device or SMALL_RUNS_PER_GPU, runs)


def run_sweep(workload: Workload, progress: TerminalProgress) -> Counter[str]:
    """Check the devices, then train the pending runs. Returns the number of runs in each final state."""
    (workload.setup.output_directory / SWEEPS_DIRECTORY).mkdir(parents=True, exist_ok=True)
    validator = _DeviceCheckValidator(workload, progress)
    pending = workload.pending
    driver = Driver(workload.setup, _select_sample_settings(workload), validator.validate_check, progress)
    with open_pool(workload, progress) as pool:
        driver.check_devices(pool)
        for sweep in workload.sweeps:
            write_sweep(sweep)
        with progress.render_progress(len(workload.runs), len(pending)):
            driver.run_jobs(pool, pending)
    pending_set = set(pending)
    return progress.outcome_counts + Counter(run.state for job, run in workload.runs.items() if job not in pending_set)


def open_pool(workload: Workload, progress: TerminalProgress) -> contextlib.AbstractContextManager[Pool]:
    options = workload.execution_options
    if options.scheduler:
        return open_dask_pool(options.scheduler, options.device, progress.print_message)
    return open_local_pool(workload.devices, workload.runs_per_device)


class _DeviceCheckValidator:
    """Validates the parity verdict and the data digests of each device check."""

    def __init__(self, workload: Workload, progress: TerminalProgress) -> None:
        self.output_directory, self.progress = workload.setup.output_directory, progress
        # For each data set, the accepted digests, each with a description of its origin.
        selected_run_digests = _collect_digests(workload.runs.values())
        stored_run_digests = _collect_digests(map(read_run, list_stored_runs(self.output_directory)))
        self.allowed_digests = stored_run_digests | selected_run_digests
        for dataset, digests in selected_run_digests.items():
            if len(digests) > 1:
                first, second, *_ = digests.values()
                raise InputError(
                    f"This sweep's runs have different {dataset} data: {first} and {second}. Move one elsewhere."
                )

    def validate_check(self, worker_name: str, outcome: Outcome) -> dict[str, str]:
        """Return each data set's digest, which every run must then match. Raises if the device must not train."""
        device, digests, report = (outcome.value[key] for key in ("device", "digests", "report"))
        device = device if device == worker_name else f"{device} of {worker_name}"
        record = write_parity(self.output_directory, device, report)
        self.progress.print_message(f"Parity on {device}: {report['verdict']} (reference: {report['reference']}).")
        if report["verdict"] != "agrees":
            details = f"{outcome.message}\n" if outcome.message else ""
            raise ParityError(f"{details}The sweep stops, because parity is not shown on {device}. See {record}")
        for dataset, digest in digests.items():
            if (allowed_digests := self.allowed_digests.get(dataset)) and digest not in allowed_digests:
                raise InputError(
                    f"The data found on {device} has other {dataset} images or labels than "
                    f"{next(iter(allowed_digests.values()))}. Give the same --data, or choose another --out."
                )
            self.allowed_digests[dataset] = {digest: f"the sweep on {device}"}
        return digests


def _collect_digests(runs: Iterable[RunStatus]) -> dict[str, dict[str, str]]:
    digests: dict[str, dict[str, str]] = defaultdict(dict)
    for run in runs:
        if run.settings and run.data:
            digests[run.settings.dataset].setdefault(run.data.digest, f"the run in {run.path}")
    return dict(digests)


def _select_sample_settings(workload: Workload) -> list[Settings]:
    """Return one run's settings for each distinct set of requirements on the data and the device."""
    return list({_get_check_key(job.settings): job.settings for job in workload.runs}.values())


def _get_check_key(settings: Settings) -> object:
    """Return a key that is equal for runs that are equivalent in the device check."""
    if settings.has_user_code or settings.init_from:
        return replace(settings, seed=0, epochs=1, eval_every=1, lr=0.0, weight_decay=0.0, label_noise=0.0)
    sizes = settings.train_size, settings.validation_size, settings.test_size, settings.batch_size
    return settings.dataset, sizes, settings.image_size, settings.precision, is_of_family(settings.model, "pyramidnet")


def _is_done(job: Job, run: RunStatus) -> bool:
    if run.state != "finished":
        return run.state == "diverged"
    if job.settings.init_from and not (run.overlap and run.overlap.complete):
        return False  # no epoch is trained again; the held-out images are checked against the source runs
    if job.correlation:
        from cifar_runs.analyses.correlation import read_correlation

        with contextlib.suppress(InputError):  # a corrupt measurement is repeated
            return (read_correlation(run.path) or {}).get("epoch") == run.epochs
        return False
    # The log is written first, so after a kill the checkpoint may be older than the log's last line.
    try:
        with safe_open(RunDirectory(run.path).checkpoint_path, "numpy") as file:
            return (file.metadata() or {}).get("epoch") == str(run.epochs)
    except (FileNotFoundError, SafetensorError):
        return True
