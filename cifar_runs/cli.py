"""Registers the training, reporting and benchmarking commands."""

import typer

from cifar_runs.commands import bench, catalogue, correlation, demo, evaluate, export, gpu_check, sweeps, train

app = typer.Typer()
app.command()(train.train)
app.command()(evaluate.evaluate)
app.command()(export.export)
app.command()(sweeps.reproduce)
app.command()(sweeps.report)
app.command()(correlation.correlation)
app.command()(bench.bench)
app.command()(gpu_check.gpu_check)
app.command("list")(catalogue.catalogue)
app.command()(demo.demo)
