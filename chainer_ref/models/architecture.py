"""Parses a model's name into its architecture."""

import difflib
import re
from dataclasses import dataclass

MODELS = (
    *("resnet20", "resnet110", "resnet164", "densenet40", "densenet-bc100", "pyramidnet272"),
    *("cnn-16-3", "cnn-16-10", "wrn-22-2", "wrn-22-7.5", "wrn-28-10", "wrn-22-5.4x2", "densenet-bc40-48"),
)
_MAX_DEPTH = 2000
_MAX_WIDTH = 128

# The family, the pattern of the numbers in a name, the canonical name, and the step and offset in
# depth = step * n + offset, for n blocks per stage.
_NAME_FORMATS = (
    ("resnet", r"(\d+)", "resnet{depth}", 6, 2),
    ("resnet-b", r"(\d+)", "resnet-b{depth}", 9, 2),
    ("pyramidnet", r"(\d+)", "pyramidnet{depth}", 9, 2),
    ("densenet", r"(\d+)", "densenet{depth}", 3, 4),
    ("densenet-bc", r"(\d+)", "densenet-bc{depth}", 6, 4),
    ("densenet-bc", r"(\d+)-(\d+)", "densenet-bc{depth}-{width:g}", 6, 4),
    ("wrn", r"(\d+)-(\d+(?:\.\d+)?)(x2)?", "wrn-{depth}-{width:g}{branch_suffix}", 6, 4),
    ("cnn", r"(\d+)-(\d+(?:\.\d+)?)", "cnn-{depth}-{width:g}", 6, 4),
)


@dataclass(frozen=True)
class Architecture:
    name: str
    family: str
    blocks: int  # in each of the three stages
    width: float | None  # WRN's k or DenseNet's growth rate, in the names that have one
    branches: int

    @property
    def paper(self) -> str:
        """The paper whose conventions the model follows. Only NCMN's models have a width in their name."""
        return "mixfeat" if self.width is None else "ncmn"


def parse_model(name: str) -> Architecture:
    """Parse a model's name, without building the model.

    Args:
        name: In canonical form or as in the papers: "resnet20", "ResNet-20", "DenseNet-BC(40, 48)" or "WRN-22-5.4×2".

    Returns:
        The model's `Architecture`. An unknown name or an impossible depth raises ValueError.

    >>> parse_model("ResNet-20")
    Architecture(name='resnet20', family='resnet', blocks=3, width=None, branches=1)
    """
    tokens = re.findall(r"[a-z]+|[\d.]+(?:x2)?", re.sub(r"\s*[x×]\s*2", "x2", name.lower()))
    letters = "".join(token for token in tokens if token.isalpha())
    numbers = "-".join(token for token in tokens if not token.isalpha())
    for family, pattern, template, step, offset in _NAME_FORMATS:
        if letters == family.replace("-", "") and (match := re.fullmatch(pattern, numbers)):
            depth = int(match[1])
            width = float(match[2]) if len(match.groups()) > 1 else None
            branch_suffix = "x2" if numbers.endswith("x2") else ""
            if family.startswith("resnet") and depth >= 164 and depth % 9 == 2:  # bottlenecks, as He et al.
                family, template, step = "resnet-b", "resnet{depth}", 9
            if depth % step != offset % step or not offset < depth <= _MAX_DEPTH:
                raise ValueError(
                    f"The depth of a {family} is {step}n + {offset}, at most {_MAX_DEPTH}; {name!r} has {depth}."
                )
            if width is not None and not 1 / 16 <= width <= _MAX_WIDTH:
                raise ValueError(f"The width in {name!r} must be from 1/16 to {_MAX_WIDTH}.")
            canonical = template.format(depth=depth, width=width, branch_suffix=branch_suffix)
            return Architecture(canonical, family, (depth - offset) // step, width, 2 if branch_suffix else 1)
    close_matches = difflib.get_close_matches(name.lower(), MODELS, n=1)
    hint = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
    raise ValueError(f"Unknown model {name!r}.{hint} The papers have {', '.join(MODELS)}; other depths work too.")
