"""The HTML report and the figures of a run."""

import base64
import io
from pathlib import Path

from bs4 import BeautifulSoup
from PIL import Image

import nflkit
from nflkit.data.tabular.datamodule import SAMPLE
from tests.helpers import load_events, run_python

HTML_SPECIAL_TEXT = '<script>alert("$x^$")<b>&amp;'


def render_report(run):
    return BeautifulSoup(nflkit.report(run).read_text(encoding="utf-8"), "html.parser")


def test_report_contains_results_figures_and_configuration(run_cli, recipe):
    run = nflkit.fit(recipe, "run", {"callbacks.ed": "nflkit.EDMonitor"})
    assert "run/report.html" in run_cli("report", "run").out
    page = render_report("run")
    assert (
        page.find("th", string="test/accuracy").find_next("td").text
        == f"{run.results['main']['test/accuracy']:.2%}"
    )
    assert page.pre.text == Path("run/main/config.yaml").read_text()
    assert "main: ed/spectrum" in [caption.text for caption in page.find_all("figcaption")]
    for image in page.find_all("img"):
        assert Image.open(io.BytesIO(base64.b64decode(image["src"].partition("base64,")[2]))).width > 100
    assert not page.find_all(["script", "link", "a"])
    assert len(load_events("run/figures").Images("curves")) == 1
    assert Path("run/figures/curves.png").is_file()


def test_report_contains_certificate_statement_and_bits():
    certificate = nflkit.certify(SAMPLE, out="run", method="compression").certificate
    page = render_report("run")
    assert certificate.statement in page.text
    assert certificate.assumptions[0] in page.text
    assert sum(int(meter["value"]) for meter in page.find_all("meter")) == certificate.bits


def test_report_escapes_user_text(recipe, image_directory):
    for split in ("train", "test"):
        (image_directory / split / "red").rename(image_directory / split / HTML_SPECIAL_TEXT)
    image_directory.rename(f"{HTML_SPECIAL_TEXT} data")
    nflkit.fit(
        recipe,
        HTML_SPECIAL_TEXT,
        {"sweep.data.path": [f"{HTML_SPECIAL_TEXT} data", f"{HTML_SPECIAL_TEXT} absent"]},
        jobs=1,
    )
    page = render_report(HTML_SPECIAL_TEXT)
    assert not page.find_all(["script", "b"])
    assert page.h1.text == HTML_SPECIAL_TEXT
    assert page.find("td", string=f"{HTML_SPECIAL_TEXT} data")
    assert f"{HTML_SPECIAL_TEXT} absent" in page.find(class_="finding").text
    assert HTML_SPECIAL_TEXT in page.pre.text


def test_report_does_not_import_torch(recipe):
    nflkit.fit(recipe, "run")
    assert (
        run_python("-c", "import nflkit, sys; nflkit.report('run'); print('torch' in sys.modules)").stdout
        == "False\n"
    )


def test_report_rejects_directory_without_run(run_cli, image_directory):
    assert "holds no run" in run_cli("report", image_directory, status=2).err


def test_grokking_recipe_writes_dynamics_figure():
    nflkit.fit("grokking", "run", {"data.prime": 7, "trainer.max_epochs": 50})
    assert Path("run/figures/dynamics-main.png").is_file()
