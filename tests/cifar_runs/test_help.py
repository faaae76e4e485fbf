"""The help text and the version of the `mixfeat` command."""

import importlib.metadata

import typer.main

from mixfeat_cli import app


def iter_subcommands(group):
    for name, command in getattr(group, "commands", {}).items():
        yield name, command
        yield from ((f"{name} {subname}", subcommand) for subname, subcommand in iter_subcommands(command))


def test_every_command_and_option_has_help():
    commands = dict(iter_subcommands(typer.main.get_command(app)))
    assert {"train", "evaluate", "cases export"} <= commands.keys()
    assert all(command.help for command in commands.values())
    options = [(name, option) for name, command in commands.items() for option in command.params]
    assert [f"{name} {option.name}" for name, option in options if not option.help] == []


def test_version_and_help_flags_print_package_metadata(mixfeat_command):
    assert mixfeat_command("--version").output == f"mixfeat {importlib.metadata.version('mixfeat')}\n"
    assert "verify a port" in mixfeat_command("--help").output
