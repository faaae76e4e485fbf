"""Parses the manual's examples, for the tests that run them."""

import re
import shlex
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# Commands that test_docs.py leaves to test_installs.py, and to cifar_runs/test_cluster_recipes.py.
INSTALL_COMMAND_PATTERN = r"(python -m )?(pip|tox)\b"
CLUSTER_COMMAND_PATTERN = r"dask |mixfeat .*--scheduler"
# Commands that take long or need a GPU. The first pattern that matches gives the options that shorten the command.
TINY_RUN_OPTIONS = "--dataset synthetic --epochs 1 --train-size 16 --test-size 16 --batch-size 16"
SINGLE_RUN_DRY_RUN_OPTIONS = "--dry-run --method vanilla --dataset cifar10 --seeds 1 --batch-size 16"
LONG_COMMANDS = {
    r"mixfeat bench": "--quick",
    r"mixfeat gpu-check": "--device cpu --only chainer-device",
    r"mixfeat verify model .*--(flax|keras|reference) ": "--input 3,4,4",
    r"mixfeat verify model .*:with_stock_eps": "--input 3,4,4",
    r"mixfeat train": TINY_RUN_OPTIONS,
    r"mixfeat reproduce figure7": "--seeds 2 --epochs 1",
    r"mixfeat reproduce (?!examples/)": f"{SINGLE_RUN_DRY_RUN_OPTIONS} --model resnet20",
}


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def extract_console_commands(pages=PAGES):
    """Map each command, without its prompt, comment or environment variables, to its documented outputs."""
    documented_outputs = defaultdict(list)
    for block in (block for page in pages for block in extract_code_blocks(page, "console")):
        leading_text, *examples = re.split(r"^\w*\$ ", block.replace("\\\n", " "), flags=re.MULTILINE)
        assert not leading_text, f"A console block must start with a prompt: {block}"
        for example in examples:
            line, _, documented_output = example.partition("\n")
            for part in line.split(" && "):
                command = shlex.join(shlex.split(re.sub(r"^([A-Z_]+=\S+ )+", "", part), comments=True))
                documented_outputs[command] += [documented_output] if documented_output else []
    return documented_outputs


def get_shortening_options(command):
    return next((options for pattern, options in LONG_COMMANDS.items() if re.match(pattern, command)), "")


def is_documented_output(documented_output, actual_output):
    """Compare words and numbers exactly, and ignore the amount of white space, which depends on the terminal's width.

    `...` matches any text within a line, such as a value that depends on rounding. A line of only `...` matches any
    number of lines.
    """
    pattern = ""
    for line in normalize_lines(documented_output):
        pattern += r"(?:.*\n)*" if line == "..." else ".*".join(map(re.escape, line.split("..."))) + r"\n"
    return re.fullmatch(pattern, "".join(f"{line}\n" for line in normalize_lines(actual_output))) is not None


def normalize_lines(text):
    return [" ".join(line.split()) for line in text.splitlines() if line.strip()]


def get_expected_exit_code(documented_outputs):
    """Return 1 if a documented output reports a difference, and otherwise 0."""
    return int(any("Likely cause" in documented_output for documented_output in documented_outputs))
