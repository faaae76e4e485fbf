"""Experiments are data: TOML files with a grid of runs and the published values."""

import re
import tomllib
from pathlib import Path

from cifar_runs.common.errors import InputError, match_choice
from cifar_runs.experiments.definition import Experiment, parse_experiment

BUILT_IN_NAMES = (
    *("table1", "table2", "table3", "figure3", "figure4", "figure5"),
    *("ncmn-table1", "ncmn-table2", "ncmn-table3", "ncmn-figure1", "ncmn-figure2"),
)
FIGURE7 = "figure7"  # it uses toy data and no run directories, so it is implemented in code and not as a grid
_MAX_BYTES = 2**20


def resolve_built_in_name(name_or_path: str) -> str | None:
    """Return the canonical name of a built-in experiment, or None if `name_or_path` is a file path."""
    path = Path(name_or_path)
    if path.suffix.lower() == ".toml" or len(path.parts) > 1:
        return None
    try:
        return match_choice("experiment", name_or_path, (*BUILT_IN_NAMES, FIGURE7))
    except InputError as error:
        if path.is_file():
            return None
        raise InputError(f"{error} Or give the path of a .toml file.") from None


def load_experiment(name_or_path: str) -> Experiment:
    """Load a built-in experiment by name, or an experiment file by path."""
    name = resolve_built_in_name(name_or_path)
    path = Path(__file__).with_name("built_in") / f"{name}.toml" if name else Path(name_or_path).expanduser()
    if not path.is_file():
        raise InputError(f"There is no experiment file {path}.")
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of 1 MiB for an experiment file.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        return parse_experiment(to_slug(path.stem), tomllib.loads(text), path.parent)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text, which TOML requires. Save it as UTF-8.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        # Show the line's repr, because the cause may be an invisible character such as a no-break space.
        line_match = re.search(r"at line (\d+)", str(error))
        line = ": " + repr(text.split("\n")[int(line_match[1]) - 1])[:120] if line_match else ""
        raise InputError(f"{path} is not valid TOML: {error}{line}") from None


def to_slug(text: str) -> str:
    """Convert `text` into a name that is safe as a path component and in a URL."""
    return re.sub(r"[\W_]+", "-", text.lower())[:48].strip("-") or "experiment"
