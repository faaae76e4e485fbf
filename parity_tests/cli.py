"""`mixfeat verify`, `mixfeat convert` and `mixfeat cases`. Each calls the corresponding public function."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from parity_tests.backends import CASE_KINDS
from parity_tests.command_runner import (
    CommandError,
    LazyFunction,
    print_messages_and_exit,
    report_verdict_and_exit,
    run_in_process,
    run_isolated,
)

if TYPE_CHECKING:  # so that each call below is checked against the real signature
    from parity_tests.cases.exchange import check_cases, export_cases
    from parity_tests.convert import convert_checkpoint
    from parity_tests.suite import verify_port
    from parity_tests.verification.layer.verify import verify_layer
    from parity_tests.verification.model.verify import verify_model, verify_training
    from parity_tests.verification.optimizer import verify_optimizer
else:
    check_cases = LazyFunction("parity_tests.cases.exchange:check_cases")
    export_cases = LazyFunction("parity_tests.cases.exchange:export_cases")
    convert_checkpoint = LazyFunction("parity_tests.convert:convert_checkpoint")
    verify_port = LazyFunction("parity_tests:verify_port")
    verify_layer = LazyFunction("parity_tests:verify_layer")
    verify_model = LazyFunction("parity_tests:verify_model")
    verify_training = LazyFunction("parity_tests:verify_training")
    verify_optimizer = LazyFunction("parity_tests:verify_optimizer")

app = typer.Typer()
verify = typer.Typer()
cases = typer.Typer(help="Verify a port in another environment or language, through files.", no_args_is_help=True)
app.add_typer(verify, name="verify")
app.add_typer(cases, name="cases")

_MODEL_HELP = "file.py:Name or module:Name (a class, factory or instance), or one of our models, such as resnet20."
_METHOD_NAMES = "mixfeat, iid-mixfeat, 1d-mixfeat, inner-mixfeat, input-mixfeat, gaussian, mn, ncmn0, ncmn1 or ncmn2."
_BUILTIN_ONLY = "For our models"
AsJson = Annotated[bool, Option("--json", help="Print the report as JSON.")]
TargetArgument = Annotated[str, Argument(metavar="TARGET", help="file.py:Name or module:Name.")]
Seed = Annotated[int, Option(min=0, help="Seeds the weights, the inputs and the global generators.")]
Device = Annotated[str, Option(help="Where a PyTorch port runs: cpu, cuda or cuda:N.")]
ChainerModel = Annotated[str | None, Option("--chainer", metavar="TARGET", help=f"In Chainer: {_MODEL_HELP}")]
TorchModel = Annotated[str | None, Option("--torch", metavar="TARGET", help="The same, in PyTorch.")]
FlaxModel = Annotated[str | None, Option("--flax", metavar="TARGET", help="Your model in Flax NNX or Linen.")]
KerasModel = Annotated[str | None, Option("--keras", metavar="TARGET", help="Your model in Keras 3.")]
ReferenceModel = Annotated[
    str | None,
    Option("--reference", metavar="TARGET", help="With --torch or --flax alone: a reference in the same framework."),
]
InputShape = Annotated[
    str | None,
    Option("--input", metavar="SHAPE", help="One sample's shape in the reference.  [default for our models: 3,32,32]"),
]
UserInputs = Annotated[
    str | None,
    Option(
        metavar="FILE", help="Your own batch: an npz of the arguments in order, or file.py:name of a tuple or dict."
    ),
]
BuiltinMethod = Annotated[str | None, Option(help=f"{_BUILTIN_ONLY}.  [default: mixfeat]")]
Classes = Annotated[int | None, Option(help=f"{_BUILTIN_ONLY}.  [default: 10]")]
Pairs = Annotated[
    list[str] | None, Option("--pair", metavar="REFERENCE=PORT", help="Pair these two layers; repeat it for more.")
]
WeightMapTarget = Annotated[
    str | None,
    Option("--map", metavar="TARGET", help="A function from the reference's arrays, by name, to the port's."),
]
Weights = Annotated[
    Path | None, Option(metavar="FILE", help="The reference's weights: its framework's checkpoint, or a run's.")
]
BatchSize = Annotated[int | None, Option(help="With --input.  [default: 8, or fewer for large images]")]
CaseDirectory = Annotated[Path, Argument(metavar="DIR", help="The directory of the case files.")]
Kinds = Annotated[
    list[str] | None, Option("--kind", help=f"Only cases of this kind; repeat it for more. {', '.join(CASE_KINDS)}.")
]


def _parse_layer_pairs(pairs: list[str] | None) -> dict[str, str]:
    names = [[name.strip() for name in pair.split("=")] for pair in pairs or ()]
    if any(len(pair) != 2 or not all(pair) for pair in names) or len(dict(names)) < len(names):
        raise typer.BadParameter("each is REFERENCE=PORT, with each layer named once", param_hint="--pair")
    return dict(names)


@verify.callback(invoke_without_command=True)
def check_builtin_port(
    context: typer.Context,
    device: Annotated[str, Option(help="cpu, cuda, or auto for both where there is a GPU.")] = "auto",
    effort: Annotated[int, Option(min=1, help="Multiplies the number of cases drawn.")] = 1,
    seed: Annotated[int, Option(min=0, help="Chooses the cases.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Check our PyTorch port against the reference or, with a subcommand, check yours."""
    if context.invoked_subcommand is None:
        report_verdict_and_exit(run_in_process(verify_port, device, effort, seed), as_json)
    if as_json or (device, effort, seed) != ("auto", 1, 0):
        raise typer.BadParameter(f"put options after '{context.invoked_subcommand}'")


@verify.command("layer")
def check_layer(
    layer: TargetArgument,
    method: Annotated[str, Option(help=_METHOD_NAMES)] = "mixfeat",
    sigma: Annotated[
        float | None, Option(help="Passed to the port, or expected of it.  [default: the paper's]")
    ] = None,
    alpha: Annotated[float | None, Option(help="The same, for inner-mixfeat.")] = None,
    framework: Annotated[str | None, Option(help="torch, chainer, flax, keras or numpy.  [default: detected]")] = None,
    device: Device = "cpu",
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Check your layer, unmodified: a class, an instance or a function, in PyTorch or Chainer."""
    outcome = run_isolated(
        verify_layer, layer, sigma, method=method, alpha=alpha, seed=seed, framework=framework, device=device
    )
    report_verdict_and_exit(outcome, as_json)


@verify.command("optimizer")
def check_optimizer(
    optimizer: TargetArgument,
    rule: Annotated[str | None, Option(help="nesterov (Chainer's NesterovAG) or ndadam.  [default: nesterov]")] = None,
    chainer: Annotated[
        str | None, Option(metavar="TARGET", help="In place of a rule: a Chainer optimiser, or a factory of one.")
    ] = None,
    framework: Annotated[str | None, Option(help="torch or chainer.  [default: detected]")] = None,
    device: Device = "cpu",
    as_json: AsJson = False,
) -> None:
    """Check your optimiser, a class or a factory, across drops of the learning rate."""
    outcome = run_isolated(verify_optimizer, optimizer, rule, chainer=chainer, framework=framework, device=device)
    report_verdict_and_exit(outcome, as_json)


@verify.command("model")
def check_model(
    chainer_model: ChainerModel = None,
    torch_model: TorchModel = None,
    flax_model: FlaxModel = None,
    keras_model: KerasModel = None,
    reference_model: ReferenceModel = None,
    input_shape: InputShape = None,
    inputs: UserInputs = None,
    weights: Weights = None,
    torch_weights: Annotated[Path | None, Option(metavar="FILE", help="The --torch model's weights.")] = None,
    flax_weights: Annotated[Path | None, Option(metavar="FILE", help="The --flax model's weights.")] = None,
    keras_weights: Annotated[Path | None, Option(metavar="FILE", help="The --keras model's weights.")] = None,
    weight_map: WeightMapTarget = None,
    pairs: Pairs = None,
    inference_only: Annotated[bool, Option("--inference-only", help="Leave training out.")] = False,
    method: BuiltinMethod = None,
    classes: Classes = None,
    sigma: Annotated[float | None, Option(help=f"{_BUILTIN_ONLY}.  [default: the paper's]")] = None,
    alpha: Annotated[float | None, Option(help="The same, for inner-mixfeat and mixup.")] = None,
    location: Annotated[
        int | None, Option(help=f"{_BUILTIN_ONLY}: (1) BN (2) ReLU (3) Conv (4).  [default: 4]")
    ] = None,
    batch_size: BatchSize = None,
    device: Device = "cpu",
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Check a whole model against a reference, and say where and why they differ.

    Give any two of --chainer, --torch, --flax and --keras. The first in that order is the reference.
    """
    outcome = run_isolated(
        verify_model,
        chainer_model,
        torch_model,
        input_shape,
        flax_model=flax_model,
        keras_model=keras_model,
        reference_model=reference_model,
        pairs=_parse_layer_pairs(pairs),
        inputs=inputs,
        weights=weights,
        torch_weights=torch_weights,
        flax_weights=flax_weights,
        keras_weights=keras_weights,
        weight_map=weight_map,
        inference_only=inference_only,
        method=method,
        classes=classes,
        sigma=sigma,
        alpha=alpha,
        location=location,
        batch_size=batch_size,
        device=device,
        seed=seed,
    )
    report_verdict_and_exit(outcome, as_json)


@verify.command("training")
def check_training(
    chainer_setup: Annotated[
        str,
        Option(
            "--chainer",
            metavar="TARGET",
            help="A function that gives (model, optimiser) or (model, optimiser, schedule). The model gives the loss.",
        ),
    ],
    torch_setup: Annotated[str, Option("--torch", metavar="TARGET", help="The same, in PyTorch.")],
    input_shape: InputShape = None,
    inputs: UserInputs = None,
    weights: Weights = None,
    weight_map: WeightMapTarget = None,
    pairs: Pairs = None,
    steps: Annotated[int, Option(min=1, max=1000, help="Training steps to compare.")] = 8,
    constant_lr: Annotated[
        bool, Option("--constant-lr", help="Training never changes lr, so do not try a change.")
    ] = False,
    schedule_steps: Annotated[
        int | None,
        Option(min=1, max=10**7, help="Iterations over which to compare the schedules.  [default: inferred]"),
    ] = None,
    epoch_length: Annotated[
        int | None, Option(min=1, help="Iterations in an epoch, for the schedules' triggers.  [default: 1]")
    ] = None,
    device: Device = "cpu",
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Check several whole steps of model, loss and optimiser, and report the first that differs."""
    outcome = run_isolated(
        verify_training,
        chainer_setup,
        torch_setup,
        input_shape,
        pairs=_parse_layer_pairs(pairs),
        inputs=inputs,
        weights=weights,
        weight_map=weight_map,
        steps=steps,
        constant_lr=constant_lr,
        schedule_steps=schedule_steps,
        epoch_length=epoch_length,
        device=device,
        seed=seed,
    )
    report_verdict_and_exit(outcome, as_json)


@app.command("convert")
def convert_weights(
    source: Annotated[Path, Argument(help="A checkpoint of Chainer, PyTorch, Flax or Keras, or a run directory.")],
    destination: Annotated[Path, Argument(help="A new .safetensors, .pt, .npz, .msgpack or .weights.h5 file.")],
    chainer_model: ChainerModel = None,
    torch_model: TorchModel = None,
    flax_model: FlaxModel = None,
    keras_model: KerasModel = None,
    reference_model: ReferenceModel = None,
    input_shape: InputShape = None,
    inputs: UserInputs = None,
    weight_map: WeightMapTarget = None,
    pairs: Pairs = None,
    method: BuiltinMethod = None,
    classes: Classes = None,
    prefix: Annotated[
        str | None, Option(help="Where the model is in a file that holds several.  [default: detected]")
    ] = None,
    optimizer_state: Annotated[
        Path | None, Option(metavar="FILE", help="The optimiser's file, if its state is not in the source.")
    ] = None,
    check: Annotated[bool, Option(help="Refuse two models, or optimisers, that differ on what is converted.")] = True,
) -> None:
    """Convert weights from one framework's checkpoint to another's.

    Give two of --chainer, --torch, --flax and --keras; our own models need none between Chainer and PyTorch. If
    --chainer and --torch both give (model, optimiser), the optimiser's state is converted too.
    """
    outcome = run_isolated(
        convert_checkpoint,
        source,
        destination,
        chainer_model,
        torch_model,
        input_shape,
        flax_model=flax_model,
        keras_model=keras_model,
        reference_model=reference_model,
        pairs=_parse_layer_pairs(pairs),
        inputs=inputs,
        weight_map=weight_map,
        method=method,
        classes=classes,
        prefix=prefix,
        optimizer_state=optimizer_state,
        check=check,
    )
    print_messages_and_exit(outcome, "Could not convert")


@cases.command("export")
def export_case_files(directory: CaseDirectory, kinds: Kinds = None) -> None:
    """Write the cases recorded from Chainer 4.4.0 to a new directory."""
    exported = run_in_process(export_cases, directory, kinds or CASE_KINDS)
    if isinstance(exported, CommandError):
        print_messages_and_exit(exported, "Could not export")
    print(f"Wrote {len(exported)} cases. Put each one's results in {directory / 'actual' / 'NAME.safetensors'}.")


@cases.command("check")
def check_case_files(directory: CaseDirectory, kinds: Kinds = None, as_json: AsJson = False) -> None:
    """Verify the results that your port wrote to DIR/actual."""
    report_verdict_and_exit(run_in_process(check_cases, directory, kinds or CASE_KINDS), as_json)
