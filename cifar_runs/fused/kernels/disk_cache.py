"""The disk cache of compiled kernels: one checksummed file for each function, dtype and CPU.

It replaces Numba's `cache=True`, which executes corrupt machine code, raises when the disk is full, skips a read-only
directory, depends on the package's path, and does not notice a change in the file of a called function.
"""

import contextlib
import hashlib
import pickle
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import llvmlite
import numba
import platformdirs
from filelock import FileLock
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult

from cifar_runs.common.files import write_atomically

# Computed at import, so that it describes the loaded code even if the files change before a kernel is compiled.
_SOURCE_DIGEST = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
).hexdigest()
_CHECKSUM_SIZE = hashlib.sha256().digest_size


class KernelCache(NullCache):
    """Numba's cache interface for one signature. A file holds the SHA-256 of its payload, and then the payload."""

    def __init__(self, kernel_name: str, target_context: Any) -> None:
        key = (
            _SOURCE_DIGEST,
            sys.implementation.cache_tag,
            numba.__version__,
            llvmlite.__version__,
            numba.config.BOUNDSCHECK,
            numba.config.OPT,
            target_context.codegen().magic_tuple(),  # the target triple, the CPU and its features
        )
        key_digest = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
        root = Path(numba.config.CACHE_DIR or platformdirs.user_cache_path("mixfeat"))
        self.path = root / "kernels" / key_digest / f"{kernel_name}.bin"

    @contextlib.contextmanager
    def lock_file(self) -> Iterator[None]:
        """Make concurrent processes wait for one compilation. Does nothing if the directory is not writable."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                self.path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(self.path.with_suffix(".lock")))
            yield

    def load_overload(self, signature: Any, target_context: Any) -> CompileResult | None:
        """Return the cached kernel, or None if its file is missing, unreadable or corrupt."""
        try:
            content = self.path.read_bytes()
        except OSError:
            return None
        checksum, payload = content[:_CHECKSUM_SIZE], content[_CHECKSUM_SIZE:]
        if hashlib.sha256(payload).digest() != checksum:
            return None
        target_context.refresh()  # initialises Numba's runtime, which the machine code calls
        return CompileResult._rebuild(target_context, *pickle.loads(payload))

    def save_overload(self, signature: Any, result: CompileResult) -> None:
        """Store the kernel if possible. After a failed write, the next process compiles it again."""
        if result.library.has_dynamic_globals:  # it contains addresses that are valid only in this process
            return
        payload = serialize.dumps(result._reduce())
        with contextlib.suppress(OSError):
            write_atomically(self.path, hashlib.sha256(payload).digest() + payload)
