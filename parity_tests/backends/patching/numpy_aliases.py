"""Restores the names that NumPy has removed since 2018, for a reference's own modules."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from unittest import mock

from parity_tests.loading.locations import get_top_level_name, is_user_path


@contextlib.contextmanager
def restore_numpy_aliases(package: str) -> Iterator[None]:
    """Within the block, `np.int` and the like exist in a user's modules and in the installed `package`."""
    from chainer_ref import _compat  # not at module level, since Chainer is optional

    def is_reference_frame(frame: FrameType) -> bool:
        module_name = frame.f_globals.get("__name__", "")
        is_user_module = is_user_path(module_name, Path(frame.f_code.co_filename))
        return is_user_module or get_top_level_name(module_name) == package or _compat.is_chainer_frame(frame)

    with mock.patch.object(_compat, "needs_removed_names", is_reference_frame):
        yield
