"""Default labels, the validation of `labels` and `baseline`, line wrapping, and labels that contain markup."""

import itertools
import json
import shutil
import subprocess
import xml.etree.ElementTree as ET

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from PIL import Image
from sweep_helpers import TINY_EXPERIMENT, read_report_csv, run_mixfeat, write_experiment_file, write_fake_sweep
from test_report_files import ParsedPage

import torch_port
from cifar_runs.common.errors import InputError
from cifar_runs.experiments import load_experiment
from cifar_runs.experiments.names import assign_labels, find_names, get_default_label
from cifar_runs.experiments.plan import Selection, plan_cells
from cifar_runs.report import figures
from cifar_runs.report.collect import collect_results
from cifar_runs.report.wrapping import wrap_label

MARKUP_LABELS = {
    "mixfeat": r"$\frac{a}$ & \input{x} 5% #1",  # the baseline, whose label is also in a heading and a footnote
    "vanilla": "<img src=x> &amp; </td>",
    "mixup": "=SUM(A1,B1)",
    "gaussian": "**a** | [b](c) `d`",
    "swapout": '_x --y "z" {{ 7*7 }}',
    "shakedrop": r"$\alpha^2$ \\[1em]",
}


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("ncmn1", "NCMN-1"),
        ("mixfeat+mixup", "MixFeat + Mixup"),
        ("style_swap.py:StyleSwap", "StyleSwap"),
        ("a+b.py:Cut+mixup", "Cut + Mixup"),
        ("mixfeat+cutmix.py:CutMix", "MixFeat + CutMix"),
        ("wrn-22-5.4x2", "WRN-22-5.4×2"),
        ("densenet-bc40-48", "DenseNet-BC(40, 48)"),
    ],
)
def test_default_label_is_the_class_name_or_the_papers_spelling(name, label):
    assert get_default_label(name) == label


@pytest.mark.parametrize("names", [list(torch_port.METHODS), list(torch_port.MODELS)])
def test_every_built_in_name_has_a_label_that_refers_to_it(names):
    for name in names:
        assert get_default_label(name) != name
        assert find_names(get_default_label(name), names) == [name]


def test_labels_apply_to_parts_and_stay_distinct():
    names = ["a.py:Cut", "a.py:Cut+mixup", "a.py:Drop", "b.py:Drop"]
    assert list(assign_labels(names, {"lib/a.py:Cut": "Ours"}).values()) == [
        *("Ours", "Ours + Mixup", "Drop (a.py:Drop)", "Drop (b.py:Drop)")
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('baseline = "mixup"', "baseline 'mixup' matches no run"),
        ('baseline = "resnet8"', "baseline 'resnet8' matches no run"),
        ('baseline = ""', "baseline '' matches no run"),
        ('baseline = ["mixfeat"]', "baseline must be text"),
        ('labels = "x"', "labels must be a table"),
        ('labels.mixfet = "x"', "'mixfet' matches no run"),
        ("labels.mixfeat = 3", "mixfeat must be text"),
        ('labels.mixfeat = " "', "1 to 100 characters"),
        (f'labels.mixfeat = "{"x" * 101}"', "1 to 100 characters"),
        ('labels = { mixfeat = "a", MixFeat = "b" }', "both refer to mixfeat"),
    ],
)
def test_invalid_baseline_or_label_is_refused_before_training(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        plan_cells(load_experiment(str(write_experiment_file(tmp_path, text + TINY_EXPERIMENT))), Selection())


@given(
    st.lists(st.sampled_from(["rate = 0.5", "Shake-Shake", "x" * 40, "a,", "σ = 0.1,", "b"]), min_size=1),
    st.integers(1, 60),
)
def test_wrapping_never_breaks_a_word_or_an_assignment(tokens, width):
    lines = wrap_label(" ".join(tokens), width)
    assert " ".join(lines) == " ".join(tokens)
    assert not any(line.startswith("=") or line.endswith("=") for line in lines)
    assert all(len(line) <= width or line in tokens for line in lines)


@pytest.fixture(scope="module")
def markup_sweep(tmp_path_factory):
    directory = tmp_path_factory.mktemp("markup")
    labels = "".join(f"labels.{name} = {json.dumps(label)}\n" for name, label in MARKUP_LABELS.items())
    grid = TINY_EXPERIMENT.replace('["vanilla", "mixfeat"]', json.dumps(list(MARKUP_LABELS)))
    path = write_experiment_file(directory, f'baseline = "mixfeat"\n{labels}{grid}')
    write_fake_sweep(directory, path, lambda settings: len(settings.method) + settings.seed)
    assert run_mixfeat("report", directory).exit_code == 0
    return directory


@pytest.mark.parametrize("suffix", ["html", "md"])
def test_markup_in_labels_stays_text_in_html_and_markdown(markup_sweep, suffix):
    text = (markup_sweep / f"report/report.{suffix}").read_text("utf-8")
    page = ParsedPage(text if suffix == "html" else MarkdownIt("js-default", {"html": True}).render(text))
    assert [page.texts.count(label) for label in MARKUP_LABELS.values()] == [2] * 6
    assert page.texts.count(f"Gain over {MARKUP_LABELS['mixfeat']}") == 2
    assert [tag for tag, _ in page.tags if tag in ("img", "a", "code")] == ["img"]


def test_formula_in_a_label_stays_text_in_csv(markup_sweep):
    expected = MARKUP_LABELS | {"mixup": "'=SUM(A1,B1)"}
    assert {row["method"]: row["label"] for row in read_report_csv(markup_sweep)} == expected


def test_mathtext_in_labels_stays_text_in_figures(markup_sweep, monkeypatch):
    monkeypatch.setitem(figures._STYLE, "svg.fonttype", "none")  # write text elements in place of glyph outlines
    [figure] = figures.render_figures(collect_results(markup_sweep).sections[0], pytest.fail)
    texts = [element.text for element in ET.fromstring(figure.files["svg"]).findall(".//{*}text")]
    assert [texts.count(label) for label in MARKUP_LABELS.values()] == [2] * 6  # a tick and a legend entry
    assert not any("shortened" in text for text in texts)


def test_long_labels_do_not_overlap_or_leave_the_figure(tmp_path, monkeypatch):
    labels = f'labels = {{ mixfeat = "{"StyleSwap" * 7}", vanilla = "{"a long baseline " * 6}" }}'
    path = write_experiment_file(tmp_path, f"{labels}{TINY_EXPERIMENT}sigma = [0.1, 0.3]\nlr = [0.05, 0.1]")
    write_fake_sweep(tmp_path, path, lambda settings: 10 + settings.seed)
    monkeypatch.setattr(figures, "_encode_figure", lambda _, caption, figure: figure)
    [figure] = figures.render_figures(collect_results(tmp_path).sections[0], pytest.fail)
    figure.draw_without_rendering()
    artists = [*figure.axes[0].get_yticklabels()]
    artists += [artist for axes in figure.axes for artist in (axes.get_legend(), axes.xaxis.label)]
    boxes = [artist.get_window_extent() for artist in artists]
    assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())


def test_figure_has_three_formats_with_the_caption_in_their_metadata(markup_sweep):
    with Image.open(markup_sweep / "report/tiny.png") as image:
        caption = image.text["Description"]
    assert caption.startswith("All runs: shortened")
    assert caption in (markup_sweep / "report/tiny.svg").read_text("utf-8")
    assert caption in ParsedPage((markup_sweep / "report/report.html").read_text("utf-8")).texts
    assert b"/Subject" in (markup_sweep / "report/tiny.pdf").read_bytes()


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="pdflatex is not installed")
def test_markup_in_labels_stays_text_in_the_compiled_table(markup_sweep, tmp_path):
    shutil.copy(markup_sweep / "report/tiny.table.tex", tmp_path)
    (tmp_path / "paper.tex").write_text(
        r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}"
        r"\begin{document}See Table~\ref{tab:tiny}.\input{tiny.table.tex}\end{document}"
    )
    for _ in range(2):
        subprocess.run(
            ["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, capture_output=True, input=b"", check=True
        )
    text = subprocess.check_output(["pdftotext", "-raw", "paper.pdf", "-"], cwd=tmp_path, encoding="utf-8")
    assert "See Table 1." in text
    # TeX's default font draws an underscore as a rule, and its other ASCII punctuation has no reliable text mapping.
    for fragment in (r"\frac{a}", r"\input{x} 5% #1", "<img src=x> &amp; </td>", "=SUM(A1,B1)", '--y "z"', r"\\[1em]"):
        assert fragment in text
