"""Download an official archive, with checksum verification and a progress bar."""

from pathlib import Path

import pooch
from rich.console import Console
from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

from cifar_runs.common.errors import InputError
from cifar_runs.data.releases import Release

RETRY_COUNT = 4  # pooch's delay grows by one second with each retry


def fetch_archive(release: Release, cache_directory: Path) -> Path:
    """Return the archive's path. pooch reuses a valid existing file, and keeps a download only if it is valid."""
    archive = cache_directory / release.url.rpartition("/")[2]
    checksums, urls = {archive.name: f"md5:{release.md5}"}, {archive.name: release.url}
    registry = pooch.Pooch(cache_directory, "", checksums, urls, retry_if_failed=RETRY_COUNT)
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn())
    try:
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
            downloader = pooch.HTTPDownloader(progressbar=_ProgressAdapter(progress, release.title), chunk_size=2**16)
            registry.fetch(archive.name, downloader=downloader)
    except (OSError, ValueError) as error:  # requests' errors are OSErrors; a wrong checksum is a ValueError
        cause = str(error) if isinstance(error, OSError) else "the downloaded file has the wrong checksum"
        raise InputError(
            f"Could not download {release.title} from {release.url} in {RETRY_COUNT + 1} attempts: {cause}. "
            f"Download that file manually (its md5 is {release.md5}), "
            f"then pass it with --data or save it as {archive}."
        ) from error
    return archive


class _ProgressAdapter:
    """Adapts a rich progress bar to the four members of tqdm's interface that pooch uses."""

    def __init__(self, progress: Progress, title: str) -> None:
        self._total = 0
        self._progress = progress
        self._task = progress.add_task(title, total=None, visible=False)

    @property
    def total(self) -> int:
        return self._total

    @total.setter
    def total(self, size: int) -> None:
        """pooch sets this at the start of each attempt."""
        self._total = size
        self.reset()

    def update(self, advance: int) -> None:
        self._progress.update(self._task, total=self.total or None, advance=advance, visible=True)

    def reset(self) -> None:
        self._progress.reset(self._task)

    def close(self) -> None:
        self._progress.update(self._task, visible=False)  # a wrong checksum may cause a retry
