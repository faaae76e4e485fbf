"""Hugging Face Hub's cache: datasets--OWNER--NAME/, with refs/main and snapshots/COMMIT/."""

from cifar_runs.data import checks
from cifar_runs.data.tree import Node, list_entries, read_file


def resolve_snapshot(directory: Node) -> Node:
    """The snapshot of the main branch if `directory` is a cached repository, and otherwise `directory` itself."""
    if not directory.name.startswith("datasets--") or "snapshots" not in (children := list_entries(directory)):
        return directory
    snapshots = list_entries(children["snapshots"])
    if "refs" in children and (main_ref := list_entries(children["refs"]).get("main")):
        commit = read_file(main_ref).decode("ascii", "replace").strip()
        if commit not in snapshots:
            raise checks.create_error(
                main_ref, f"names the commit {commit:.40}, which has no snapshot. Download it again."
            )
        return snapshots[commit]
    if len(snapshots) != 1:
        cause = f"has {len(snapshots)} snapshots and no refs/main to choose one"
        raise checks.create_error(directory, f"{cause}. Pass a directory in snapshots/ as --data.")
    return next(iter(snapshots.values()))


def find_repository(node: Node) -> Node | None:
    """The cached repository of which `node` is a snapshot, or None."""
    return node.parent.parent if node.parent.name == "snapshots" else None
