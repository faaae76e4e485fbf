"""Divides a table of cases between `tox` and `tox -e full`."""

import pytest


def mark_full_except(table, quick_names):
    assert set(quick_names) <= set(table)
    return [pytest.param(name, marks=() if name in quick_names else pytest.mark.full) for name in table]
