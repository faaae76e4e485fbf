"""`mixfeat bench`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from cifar_runs.commands import Device, Kernels, Precision, handle_command_errors, require_new_file
from cifar_runs.common.errors import InputError, match_choice


def bench(
    device: Device = "auto",
    precision: Precision = "fp32",
    kernels: Kernels = "auto",
    part: Annotated[
        list[str] | None, Option(help="layer, epoch, seeds, models, methods, sizes, own or verify; repeatable.")
    ] = None,
    model: Annotated[
        list[str] | None, Option(help="For the part `own`: file.py:Net or a built-in model; repeatable.")
    ] = None,
    case: Annotated[str, Option(help="Only the cases whose names contain this.")] = "",
    skip: Annotated[
        list[str] | None, Option(help="Do not time stock, tuned, unfused, vanilla, chainer or copy; repeatable.")
    ] = None,
    rounds: Annotated[
        int | None, Option(min=2, max=1000, help="Samples of each implementation: 5, or 3 on a GPU.")
    ] = None,
    images: Annotated[int | None, Option(min=128, max=1_000_000, help="In an epoch: 640, or 50,000 on a GPU.")] = None,
    quick: Annotated[bool, Option("--quick", help="One tiny case of each part, as a smoke test.")] = False,
    out: Annotated[Path | None, Option(help="Write every sample to this new JSON file.")] = None,
) -> None:
    """Time our code against stock PyTorch, tuned PyTorch and the Chainer reference."""
    with handle_command_errors():
        import json
        from dataclasses import asdict

        from cifar_runs.backends.devices import resolve_device
        from cifar_runs.backends.kernels import KERNELS, validate_kernels
        from cifar_runs.bench.parts import BASELINES, PARTS, BenchmarkConfig
        from cifar_runs.bench.tables import describe_hardware, format_table
        from cifar_runs.bench.timing import open_timer
        from cifar_runs.common.files import write_atomically
        from cifar_runs.protocol.settings import PRECISIONS

        precision = match_choice("precision", precision, PRECISIONS)
        device, kernels = resolve_device("torch", device, precision), match_choice("kernels", kernels, KERNELS)
        skipped_baselines = tuple(match_choice("skip", name, BASELINES) for name in skip or ())
        config = BenchmarkConfig(device, precision, quick, images, case, tuple(model or ()), kernels, skipped_baselines)
        on_cpu = device == "cpu"
        default_parts = [name for name in PARTS if name != "seeds" or not on_cpu]
        names = [match_choice("part", name, PARTS) for name in part or default_parts]
        if part and "own" in names and not model:
            raise InputError("The part `own` needs --model file.py:Net.")
        for user_model in config.user_models:  # validated before any part runs
            validate_kernels(kernels, "torch", device, config.build_settings(user_model, "vanilla", 1))
        validate_kernels(kernels, "torch", device, config.build_epoch_settings())
        if out is not None:
            require_new_file(out)
        rounds = rounds or (5 if on_cpu else 3)
        hardware = describe_hardware(device)
        typer.echo(f"{hardware}; {precision}, --kernels {kernels}.")
        typer.echo(f"Medians of {rounds} rounds ± half the interquartile range.")
        for name, reason in config.skip_reasons.items():
            typer.echo(f"Not measured: {name}, because {reason}.")

        samples = {}
        for name in names:
            results = []
            with open_timer(device, rounds) as timer:
                for result in PARTS[name](config, timer):
                    typer.echo(f"timed {result.case}", err=True)
                    results.append(result)
            if results:
                typer.echo(f"\n{PARTS[name].__doc__}:\n\n{format_table(results)}")
                samples[name] = [asdict(result) for result in results]
                if out is not None:
                    record = {"format": 1, "hardware": hardware, "precision": precision, "kernels": kernels, **samples}
                    write_atomically(out, json.dumps(record).encode() + b"\n")
        if not samples:
            raise InputError(f"No case has {case!r} in its name.")
