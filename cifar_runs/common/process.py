"""Process-wide configuration. Commands and their workers apply it; importing a package never does."""

import ctypes
import multiprocessing
import os
import platform
import threading

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def configure_malloc() -> None:
    """Make glibc's malloc retain freed memory. By default it unmaps large tensors, so every step page-faults."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def release_memory() -> None:
    """Return the memory that malloc retains after `configure_malloc` to the operating system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def terminate_with_parent() -> None:
    """Make this worker process exit as soon as its parent exits or is killed."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def wait_for_parent() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()
