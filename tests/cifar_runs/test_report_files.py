"""A report's figures and files."""

import base64
import json
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt
from matplotlib.collections import PolyCollection
from sweep_helpers import TINY_EXPERIMENT, read_report_csv, run_mixfeat, write_experiment_file, write_fake_sweep

from cifar_runs.common.files import write_atomically
from cifar_runs.experiments.plan import Selection
from cifar_runs.report import figures
from cifar_runs.report.collect import collect_results

SPECIAL_TEXT = r"=SUM(A1) <script>alert(1)</script> [a](b) *x* | \input{x} $\frac$ 100% #1 _ & ~ ^ {{ 7*7 }}"


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture
def draw_figures(monkeypatch):
    def draw_section(out):
        captured_figures = []

        def capture_figure(description, caption, figure):
            figure.caption = caption
            captured_figures.append(figure)

        monkeypatch.setattr(figures, "_encode_figure", capture_figure)
        figures.render_figures(collect_results(out).sections[0], pytest.fail)
        return captured_figures

    return draw_section


def get_legend_labels(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]


def get_series_points(axes):
    return [[tuple(point) for point in series.lines[0].get_xydata()] for series in axes.containers]


def test_figure4_plots_the_run_results(tmp_path, draw_figures):
    def get_outcome(settings):
        if (settings.method, settings.seed, settings.label_noise) == ("mixup", 1, 0.5):
            return {"error": 90, "epochs": 2, "diverged": True}
        return 10 + 100 * settings.label_noise * (settings.method == "vanilla") + 2 * settings.seed

    write_fake_sweep(tmp_path, "figure4", get_outcome, Selection(changes={"epochs": 8, "eval_every": 4}, seeds=[0, 1]))
    [figure] = draw_figures(tmp_path)
    left, centre, right = figure.axes
    assert get_series_points(left)[0] == [(percent, 11 + percent) for percent in range(0, 60, 10)]
    assert get_legend_labels(left) == ["Vanilla", "MixFeat", "Mixup (1 run missing)", "MixFeat + Mixup"]
    assert centre.lines[0].get_xydata().tolist() == [[4, 63.5], [8, 61]]
    assert "Mixup (1 diverged)" in get_legend_labels(centre)
    assert (len(right.lines), get_legend_labels(right)[-2:]) == (8, ["test loss", "train loss"])
    assert figure.caption.startswith("All runs: shortened.") and "1 diverged" in figure.caption
    assert not figure.texts  # the caption is not drawn


def test_figure5_series_do_not_mix_settings(tmp_path, draw_figures):
    write_fake_sweep(tmp_path, "figure5", lambda settings: 10, Selection(changes={"epochs": 1}, seeds=[0]))
    sizes, variants, sigma = draw_figures(tmp_path)[0].axes
    assert [[x for x, _ in line] for line in get_series_points(sizes)] == [
        [1000, 2000, 5000, 10_000, 25_000, 50_000]
    ] * 4
    assert [len(line) for line in get_series_points(variants)] == [8, 8, 8, 6, 8]
    assert [len(line) for line in get_series_points(sigma)] == [8] * 4
    assert "the paper's" not in get_legend_labels(variants)  # these runs are shortened
    write_fake_sweep(tmp_path, "figure5", lambda settings: 20, Selection({"method": ["mixfeat"]}, {"epochs": 2}, [0]))
    [figure] = draw_figures(tmp_path)
    for axes in figure.axes:
        assert all(len({y for _, y in line}) == 1 for line in get_series_points(axes))
    assert [len(line) for line in get_series_points(figure.axes[0])] == [6] * 5


def test_sigma_panel_series_have_error_bands(tmp_path, draw_figures):
    path = write_experiment_file(tmp_path, TINY_EXPERIMENT + "sigma = [0.1, 0.3]\n[[panel]]\nx = 'sigma'")
    write_fake_sweep(tmp_path, path, lambda settings: (20 if settings.method == "vanilla" else 10) + 2 * settings.seed)
    [axes] = draw_figures(tmp_path)[0].axes
    [vanilla] = axes.patches
    heights = vanilla.get_patch_transform().transform(vanilla.get_path().vertices)[:, 1]
    assert (min(heights), max(heights)) == pytest.approx((20, 22))
    [band] = [item for item in axes.collections if isinstance(item, PolyCollection)]
    assert band.get_paths()[0].get_extents().extents == pytest.approx([0.1, 10, 0.3, 12])


@pytest.fixture
def tiny_sweep(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "cifar_runs.report.writing.render_figures",
        lambda *_: [figures.RenderedFigure("", "", {"svg": b"<svg/>", "pdf": b"%PDF"})],
    )
    return lambda error: write_fake_sweep(tmp_path, write_experiment_file(tmp_path), lambda settings: error)


@pytest.mark.parametrize("name", ["report.md", "report.html", "report.csv", "report.tex", "tiny.svg", "tiny.pdf"])
@pytest.mark.parametrize("edited", [False, True])
def test_user_written_or_edited_file_is_not_overwritten(tmp_path, tiny_sweep, name, edited):
    tiny_sweep(10)
    if edited:
        run_mixfeat("report", tmp_path)
    else:
        (tmp_path / "report").mkdir()
    with (tmp_path / "report" / name).open("a") as file:
        file.write("My own words.")
    contents_before = {path: path.read_bytes() for path in tmp_path.glob("report/[!.]*")}
    result = run_mixfeat("report", tmp_path, "--out", tmp_path / "report")
    assert result.exit_code == 2 and name in result.output
    for error in (20, 30):
        tiny_sweep(error)
        assert "report-2/report.html" in run_mixfeat("report", tmp_path).output
        assert f"{error}.00" in (tmp_path / "report-2/report.md").read_text("utf-8")
    assert {path: path.read_bytes() for path in tmp_path.glob("report/[!.]*")} == contents_before


def test_report_is_regenerated_after_a_failed_write_and_keeps_user_files(tmp_path, tiny_sweep, monkeypatch):
    def raise_on_markdown(path, content):
        if path.name == "report.md":
            raise OSError("No space left on device")
        write_atomically(path, content)

    tiny_sweep(10)
    run_mixfeat("report", tmp_path)
    (tmp_path / "report/notes.md").write_text("My own words.")
    tiny_sweep(20)
    with monkeypatch.context() as patch:
        patch.setattr("cifar_runs.storage.report_files.write_atomically", raise_on_markdown)
        assert run_mixfeat("report", tmp_path).exit_code == 2
    tiny_sweep(30)
    run_mixfeat("report", tmp_path)
    assert read_report_csv(tmp_path)[0]["test_error"] == "30"
    assert (tmp_path / "report/notes.md").read_text() == "My own words."


def test_sweep_without_finished_runs_has_a_report(tmp_path):
    def get_outcome(settings):
        return {"error": 50, "epochs": 1} if settings.method == "mixup" else None

    write_fake_sweep(tmp_path, "figure4", get_outcome, Selection(changes={"eval_every": 5}, seeds=[0]))
    write_fake_sweep(tmp_path, "ncmn-figure1", lambda settings: None)
    assert "74 runs: 68 not started, 6 unfinished." in run_mixfeat("report", tmp_path).output
    assert [path.name for path in tmp_path.glob("report/*.svg")] == ["figure4.svg"]


@pytest.fixture(scope="module")
def special_report(tmp_path_factory):
    """A report whose names contain special characters, written by a process that can import neither framework."""
    directory = tmp_path_factory.mktemp("special")
    title, notes = json.dumps(SPECIAL_TEXT), json.dumps(["1. # \x1b[31mred\n\nmore"])
    text = f"title = {title}\nnotes = {notes}\n{TINY_EXPERIMENT}[[panel]]\ntitle = {title}\ncurves = 'test_error'"
    write_fake_sweep(
        directory / "out", write_experiment_file(directory, text, "..=é <b>.toml"), lambda settings: 10 + settings.seed
    )
    [record] = directory.glob("out/sweeps/*.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"name": "../../é <b>"}))
    for name in ("config.json", "log.jsonl"):
        (directory / "out" / "<i>\x1b[31m").mkdir(exist_ok=True)
        (directory / "out" / "<i>\x1b[31m" / name).write_text("oops")
    code = "import sys; sys.modules.update(torch=None, chainer=None); import mixfeat_cli; mixfeat_cli.main()"
    process = subprocess.run(
        [sys.executable, "-c", code, "report", "out"], cwd=directory, capture_output=True, encoding="utf-8"
    )
    assert (process.returncode, process.stderr) == (0, "")
    return directory / "out", process.stdout


def test_names_are_escaped_in_terminal_csv_and_file_names(special_report):
    out, output = special_report
    assert SPECIAL_TEXT in output
    assert "\x1b" not in output
    assert read_report_csv(out)[0]["title"] == f"'{SPECIAL_TEXT}"
    assert list(out.parent.rglob("*.svg")) == [out / "report" / "é-b.svg"]


def test_html_is_self_contained_and_escapes_names(special_report):
    page = ParsedPage((special_report[0] / "report/report.html").read_text("utf-8"))
    assert page.texts.count(SPECIAL_TEXT) == 2  # the title and the heading
    assert not {"script", "b", "i"} & {tag for tag, _ in page.tags}
    links = [value for _, attributes in page.tags for key, value in attributes.items() if key in ("src", "href")]
    assert all(link.startswith(("data:", "#")) for link in links)
    assert base64.b64decode(links[-1].partition(",")[2]) == (special_report[0] / "report/é-b.svg").read_bytes()


def test_markdown_escapes_names(special_report):
    page = ParsedPage(
        MarkdownIt("js-default", {"html": True}).render((special_report[0] / "report/report.md").read_text("utf-8"))
    )
    tags = [tag for tag, _ in page.tags]
    assert SPECIAL_TEXT in page.texts
    assert not {"script", "a", "em", "i", "ol"} & set(tags)
    assert (tags.count("tr"), tags.count("td")) == (6, 2 * tags.count("th"))
    assert [attributes["src"] for tag, attributes in page.tags if tag == "img"] == ["%C3%A9-b.svg"]


def test_latex_escapes_names(special_report):
    text = (special_report[0] / "report/report.tex").read_text("utf-8")
    assert r"\textbackslash{}input\{x\} \$\textbackslash{}frac\$ 100\% \#1 \_ \& \textasciitilde{}" in text
    assert {len(re.findall(r"(?<!\\)&", line)) for line in text.splitlines() if line.endswith(r" \\")} == {2, 3}


@pytest.fixture(scope="module")
def latex(special_report, tmp_path_factory):
    """LaTeX for the widest and the longest built-in tables, in both frameworks, and for one with special characters."""
    directory = tmp_path_factory.mktemp("latex")
    for name in ("table1", "figure5", "ncmn-table3"):
        write_fake_sweep(
            directory, name, lambda settings: 5 + settings.seed + len(settings.method), Selection(seeds=[0, 1])
        )
    shortened = Selection(changes={"epochs": 1, "batch_size": 64}, seeds=[0, 1])
    write_fake_sweep(directory, "table1", lambda settings: 50 if settings.seed else None, shortened, "chainer")
    title = "λ ≤ 1 für Čech, ð 混合 " + "x" * 150
    text = f"title = '{title}'\nnotes = '{title}'\n{TINY_EXPERIMENT}"
    write_fake_sweep(directory, write_experiment_file(directory, text), lambda settings: 10)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cifar_runs.report.writing.render_figures", lambda *_: [])
        run_mixfeat("report", directory)
    return "".join((root / "report/report.tex").read_text("utf-8") for root in (special_report[0], directory))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
@pytest.mark.parametrize("columns", ["onecolumn", "twocolumn"])
def test_latex_compiles_and_fits_the_page(special_report, latex, tmp_path, columns):
    shutil.copy(special_report[0] / "report/é-b.pdf", tmp_path / "figure.pdf")
    preamble = rf"\documentclass[{columns}]{{article}}\usepackage{{booktabs,graphicx}}\begin{{document}}"
    figure = r"\noindent\includegraphics[width=\linewidth]{figure.pdf}"
    (tmp_path / "paper.tex").write_text(f"{preamble}\n{figure}\n\n{latex}\\end{{document}}", "utf-8")
    process = subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, capture_output=True, input=b"")
    assert process.returncode == 0, process.stdout[-2000:]
    assert "(continued)" in latex
    assert not re.findall(rb".*(?:Overfull|too large|Missing character).*", (tmp_path / "paper.log").read_bytes())
