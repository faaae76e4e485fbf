"""Everything that determines a run's numbers. Each option of `train` is declared once, as a field of `Settings`.

The command line, `cifar_runs.train`, experiment files, validation and config.json all follow from these declarations.
"""

import functools
import hashlib
import json
import math
from collections.abc import Collection
from dataclasses import MISSING, dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, get_args

from cifar_runs.common.errors import InputError
from cifar_runs.common.option_values import MIXUP_PREFIX, NO_OPTIONS, OptionValues
from cifar_runs.protocol.recipes import PROTOCOLS, Recipe
from cifar_runs.user.targets import split_after_target

if TYPE_CHECKING:
    from cifar_runs.user.code import Code

PRECISIONS = ("fp64", "fp32", "tf32", "bf16")
AUGMENTATIONS = ("flip-crop", "crop", "none")
NORMALIZATIONS = ("dataset", "imagenet")

_MAX_NAME_LENGTH = 40  # of a user's class in the name of a run directory
_EPOCH_LIMITS, _SIZE_LIMITS = (1, 1_000_000), (1, 100_000_000)


@dataclass(frozen=True)
class InitialWeights:
    """A run's weights and running statistics, as they were when a command began."""

    run: Path
    name: str
    sha256: str


class UserFiles(NamedTuple):
    """The files that the hashes in a run's settings refer to."""

    model: "Code | None" = None
    method: "Code | None" = None
    initial_weights: InitialWeights | None = None
    mixup: "Code | None" = None  # the second part of a combined method

    @property
    def codes(self) -> "list[Code]":
        return [code for code in (self.model, self.method, self.mixup) if code]

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        """Stored settings never supply files."""
        from pydantic_core import core_schema

        return core_schema.no_info_plain_validator_function(lambda _: NO_FILES)


NO_FILES = UserFiles()


class OptionSpec(NamedTuple):
    """How a user gives a setting.

    Attributes:
        help: The text of `--help`.
        default: The value if the user gives none. None leaves it unset, or to the method or the protocol.
        limits: The lowest and highest value: far beyond real use, and tight enough to catch a typing error.
        choices: The names that it may have, in any spelling.
        noun: What an error message calls one of `choices`.
        metavar: What `--help` calls the value.
        in_reproduce: Whether `mixfeat reproduce` has the option too, to override an experiment's value.
    """

    help: str
    default: Any = None
    limits: tuple[float, float] | None = None
    choices: Collection[str] | None = None
    noun: str | None = None
    metavar: str | None = None
    in_reproduce: bool = False


def create_option_field(help: str, default: Any = None, *, if_not_stored: Any = MISSING, **details: Any) -> Any:
    """A field of `Settings` that is an option. `if_not_stored` is its value in runs from before it existed."""
    return field(default=if_not_stored, metadata={"option": OptionSpec(help, default, **details)})


@dataclass(frozen=True)
class Settings:
    """The settings of a run. The framework and the device are not among them: a run may be continued on another.

    A new setting goes at the end, with `if_not_stored` set to what runs did before it existed. Stored runs then keep
    their meaning and their directory names.
    """

    __pydantic_config__: ClassVar[dict[str, Any]] = {"strict": True, "extra": "forbid", "allow_inf_nan": False}

    model: str = create_option_field("One that `mixfeat list` names, or your own: file.py:Net.", "resnet20")
    method: str = create_option_field(
        "One that `mixfeat list` names, or your own: file.py:Layer. Append +mixup or +file.py:CutMix to combine.",
        "mixfeat",
    )
    dataset: str = create_option_field("cifar10, cifar100, synthetic, or custom with --data.", "cifar10")
    protocol: str = create_option_field("mixfeat or ncmn; by default that of the model's paper.", choices=PROTOCOLS)
    sigma: float | None = create_option_field("The method's σ.")
    alpha: float | None = create_option_field("The α of the method's Beta(α, α).")
    location: int | None = create_option_field("Where to mix, in (1) BN (2) ReLU (3) Conv (4).")
    epochs: int = create_option_field(
        "Passes over the training images; by default the protocol's.", limits=_EPOCH_LIMITS, in_reproduce=True
    )
    eval_every: int = create_option_field(
        "Epochs between tests and checkpoints.", 1, limits=_EPOCH_LIMITS, in_reproduce=True
    )
    batch_size: int = create_option_field(
        "Images in a step; by default the protocol's.", limits=(1, 65_536), in_reproduce=True
    )
    lr: float = create_option_field("The initial learning rate; by default the protocol's.", limits=(0, math.inf))
    weight_decay: float = create_option_field(
        "L2 decay of the weights; by default the protocol's.", limits=(0, math.inf)
    )
    train_size: int | None = create_option_field(
        "Train on a subset, which the seed chooses.", limits=_SIZE_LIMITS, in_reproduce=True
    )
    test_size: int | None = create_option_field(
        "Test on a subset, the same for every seed.", limits=_SIZE_LIMITS, in_reproduce=True
    )
    label_noise: float = create_option_field(
        "The fraction of training labels made wrong, 0 to 1.", 0.0, limits=(0, 1), in_reproduce=True
    )
    precision: str = create_option_field("fp64, fp32, tf32 or bf16.", "fp32", choices=PRECISIONS, in_reproduce=True)
    seed: int = create_option_field(
        "Determines the initial weights, the batches, the crops and the draws.", 0, limits=(0, 2**32 - 1)
    )
    augment: str = create_option_field(
        "flip-crop, crop or none. By default the papers' flip-crop, but crop unless --data is official CIFAR.",
        choices=AUGMENTATIONS,
        noun="augmentation",
        if_not_stored="flip-crop",
        in_reproduce=True,
    )
    validation_size: int | None = create_option_field(
        "Hold out this many training images, the same for every seed and balanced by class.",
        limits=_SIZE_LIMITS,
        if_not_stored=None,
        in_reproduce=True,
    )
    model_sha256: str | None = None  # of a user's code
    method_sha256: str | None = None
    # The option is a path, and the setting is that run's name.
    init_from: str | None = create_option_field(
        "Start from the weights in this run directory.", metavar="RUN", if_not_stored=None
    )
    init_sha256: str | None = None
    mixup_sha256: str | None = None  # of a user's code that is the second part of a combined method
    # These two hold only the arguments that differ from the constructor's defaults.
    model_options: OptionValues = create_option_field(  # noqa: RUF009  (it is immutable)
        "A constructor argument of your own model. Repeat it for each.",
        metavar="NAME=VALUE",
        if_not_stored=NO_OPTIONS,
        in_reproduce=True,
    )
    method_options: OptionValues = create_option_field(  # noqa: RUF009  (it is immutable)
        "A constructor argument of your own method. Repeat it for each.",
        metavar="NAME=VALUE",
        if_not_stored=NO_OPTIONS,
        in_reproduce=True,
    )
    image_size: int | None = create_option_field(
        "Resize each image's shorter side to this many pixels, and crop the central square.",
        limits=(5, 4096),
        if_not_stored=None,
        in_reproduce=True,
    )
    normalization: str = create_option_field(
        "dataset (the default), or imagenet for a model that was pretrained with ImageNet's mean and std.",
        choices=NORMALIZATIONS,
        if_not_stored="dataset",
        in_reproduce=True,
    )
    # Not settings, since they follow from the code. They are stored so that a report need not execute it.
    model_defaults: OptionValues = field(default=NO_OPTIONS, compare=False, repr=False)
    method_defaults: OptionValues = field(default=NO_OPTIONS, compare=False, repr=False)
    # Not a setting: it is sent to a worker with the settings, and is neither stored nor compared.
    files: UserFiles = field(default=NO_FILES, compare=False, repr=False)

    @property
    def has_user_code(self) -> bool:
        return bool(self.model_sha256 or self.method_sha256 or self.mixup_sha256)

    @property
    def stored(self) -> dict[str, Any]:
        """Every setting by name, as config.json holds them."""
        return {name: _to_json(getattr(self, name)) for name in SETTING_TYPES_BY_NAME} | self.stored_defaults

    @property
    def stored_defaults(self) -> dict[str, Any]:
        """The defaults of a user's constructors, which stored files hold beside the settings."""
        return {name: dict(defaults) for name in _DEFAULTS_FIELDS if (defaults := getattr(self, name))}

    def get_arguments(self, table: str) -> dict[str, Any]:
        """The "model_options" or "method_options", and the defaults of the constructor's other arguments."""
        return {**getattr(self, table.replace("options", "defaults")), **getattr(self, table)}

    @property
    def method_parts(self) -> list[str]:
        """The method's name, or the names of the two parts of a combined method, with the mixup last."""
        if not self.method_sha256:
            return self.method.split("+", 1)
        return [part for part in split_after_target(self.method) if part]  # a file's name may contain "+"

    def get_part_options(self, role: str) -> dict[str, Any]:
        """The stored options of the "model", of the "method" or its first part, or of its second part, "mixup"."""
        return {
            name.removeprefix(MIXUP_PREFIX): value
            for name, value in (self.model_options if role == "model" else self.method_options).items()
            if name.startswith(MIXUP_PREFIX) == (role == "mixup")
        }

    @property
    def recipe(self) -> Recipe:
        """The protocol with this run's own values."""
        return replace(PROTOCOLS[self.protocol], **{name: getattr(self, name) for name in RECIPE_SETTINGS})

    @property
    def method_settings(self) -> dict[str, Any]:
        """sigma, alpha and location, as keyword arguments for `build_model`."""
        return {name: getattr(self, name) for name in METHOD_SETTINGS}

    @property
    def dtype(self) -> str:
        """The dtype of the weights and the data."""
        return "float64" if self.precision == "fp64" else "float32"

    @property
    def identity(self) -> dict[str, Any]:
        """What the run's name is hashed from: the settings, except those at their `if_not_stored` value."""
        return {
            setting.name: _to_json(value)
            for setting in fields(self)
            if setting.compare and (value := getattr(self, setting.name)) != setting.default
        }

    @property
    def name(self) -> str:
        """A directory name, which two runs share only if all their settings are equal."""
        digest = hashlib.sha256(json.dumps(self.identity, sort_keys=True).encode()).hexdigest()[:10]
        model, *parts = (name.rpartition(":")[2][:_MAX_NAME_LENGTH] for name in (self.model, *self.method_parts))
        method = "+".join(parts)
        return f"{self.dataset}-{model}-{method}-seed{self.seed}-{digest}"


# The type of each setting, apart from None.
SETTING_TYPES_BY_NAME: dict[str, Any] = {
    setting.name: (*get_args(setting.type), setting.type)[0] for setting in fields(Settings) if setting.compare
}
OPTIONS: dict[str, OptionSpec] = {
    setting.name: setting.metadata["option"] for setting in fields(Settings) if setting.metadata
}
HASH_SETTINGS = tuple(name for name in SETTING_TYPES_BY_NAME if name not in OPTIONS)  # computed from a user's files
METHOD_SETTINGS = ("sigma", "alpha", "location")  # their defaults are the method's
_DEFAULTS_FIELDS = ("model_defaults", "method_defaults")
RECIPE_SETTINGS = ("epochs", "batch_size", "lr", "weight_decay")  # their defaults are the protocol's


def parse_stored_settings(stored: Any) -> Settings:
    """Parse the settings of a stored JSON file, which may predate some of them or have been edited.

    `parse_stored_settings(config["settings"])` gives those of a run. Raises InputError.
    """
    import pydantic  # slow to import, and `mixfeat --help` imports this module

    try:
        settings = _get_type_adapter().validate_json(json.dumps(stored))
    except pydantic.ValidationError as errors:
        error = errors.errors()[0]
        if not error["loc"] or error["type"] == "missing":
            raise InputError("its settings are not those of a mixfeat run") from None
        if (name := error["loc"][0]) not in (*SETTING_TYPES_BY_NAME, *_DEFAULTS_FIELDS):
            raise InputError(f"its setting {name!r:.80} is unknown; if it is from a newer mixfeat, upgrade") from None
        raise InputError(f"its {name} is {error['input']!r:.80}") from None
    if settings.protocol not in PROTOCOLS or settings.augment not in AUGMENTATIONS:
        raise InputError("its protocol or its augmentation is unknown")
    if settings.normalization not in NORMALIZATIONS:
        raise InputError(f"its normalization is {settings.normalization!r:.80}")
    if min(settings.epochs, settings.eval_every) < 1:
        raise InputError("its epochs and eval_every must be at least 1")
    return settings


def _to_json(value: Any) -> Any:
    return dict(value) if isinstance(value, OptionValues) else value


@functools.cache
def _get_type_adapter() -> Any:
    import pydantic

    return pydantic.TypeAdapter(Settings)


def get_default_augmentation(dataset: str) -> str:
    """The papers' augmentation, except for a user's own images: flipping would corrupt digits, text and arrows."""
    return "crop" if dataset == "custom" else "flip-crop"


def clear_method(settings: Settings) -> Settings:
    """A value that is equal for runs that differ only in their method and its options."""
    return replace(
        settings,
        method="",
        method_sha256=None,
        mixup_sha256=None,
        sigma=None,
        alpha=None,
        location=None,
        method_options=NO_OPTIONS,
        method_defaults=NO_OPTIONS,
    )


def check_train_size(train_size: int, batch_size: int) -> None:
    if train_size < batch_size:
        raise InputError(
            f"The training set of {train_size} images is smaller than a batch of {batch_size}. "
            "Lower --batch-size or raise --train-size."
        )
