"""A report in a notebook and on a page, read back by an HTML parser."""

import base64
import io
import re
import sys
from dataclasses import replace
from html.parser import HTMLParser

import matplotlib.image
import matplotlib.pyplot as plt
import pytest

import torchbvm as bvm
from tests.diagnostics.cases import diagnosed
from tests.test_plots import chained_report, report, with_parameter_named


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append((self.lasttag, data))

    def text(self, *tags):
        return [text for tag, text in self.texts if tag in tags]

    @property
    def pictures(self):
        sources = [attributes["src"] for tag, attributes in self.tags if tag == "img"]
        return [base64.b64decode(source.removeprefix("data:image/png;base64,"), validate=True) for source in sources]


def saved(result, folder):
    result.save_html(folder / "report.html")
    return Parsed((folder / "report.html").read_text("utf-8"))


def test_a_notebook_shows_the_words_of_the_text_without_matplotlib(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("matplotlib")]:
        monkeypatch.setitem(sys.modules, name, None)
    result = report(2)
    shown = [text for tag, text in Parsed(result._repr_html_()).texts if tag != "style"]
    assert result.findings
    assert " ".join(shown).split() == re.sub(r"(?m)^(-+$|\[\d+\] )", "", str(result)).split()
    with pytest.raises(bvm.Error, match=r"\[plots\]"):
        result.save_html("never written.html")


def test_a_notebook_keeps_its_own_styles_and_colours():
    (style,) = Parsed(report(1)._repr_html_()).text("style")
    selectors = [part for rule in re.findall(r"([^{}]+){", re.sub(r"\(.*?\)", "", style)) for part in rule.split(",")]
    assert {selector.split()[0] for selector in selectors} == {".torchbvm"}
    assert set(re.findall(r"[ {]color: (\S+);", style)) == {"inherit"}


def test_names_and_notes_stay_text(tmp_path):
    name, model_name, note = '"><img src=x> &amp; $\\a{$', "</title><script>alert(1)</script>", "</dd><!-- <b>"
    result = replace(diagnosed(with_parameter_named(name, model_name)), notes=(note,))
    for parsed, images in ((Parsed(result._repr_html_()), 0), (saved(result, tmp_path), 1)):
        tags = [tag for tag, _ in parsed.tags]
        assert (tags.count("img"), {"script", "b"} & set(tags)) == (images, set())
        assert parsed.text("td")[0] == name
        assert parsed.text("p")[0].startswith(model_name)
        assert parsed.text("dd")[-1] == note
        assert name in " ".join(parsed.text("li"))
    assert parsed.text("title")[0].startswith(model_name)


def test_a_page_holds_its_plots_and_leaves_pyplot_alone(tmp_path):
    before = plt.get_fignums(), dict(dict.items(plt.rcParams))  # reading the backend would choose one
    page = saved(report(2), tmp_path)
    assert (plt.get_fignums(), dict(dict.items(plt.rcParams))) == before
    assert [path.name for path in tmp_path.iterdir()] == ["report.html"]
    assert not any("href" in attributes or ("src" in attributes and tag != "img") for tag, attributes in page.tags)
    images = [matplotlib.image.imread(io.BytesIO(picture)) for picture in page.pictures]
    assert [(image[..., 2] - image[..., 0] > 0.1).mean() > 0.02 for image in images] == [True, True]  # the blue


def test_a_report_loaded_without_its_model_gives_the_same_page(tmp_path):
    result = report(2)
    bvm.save(result, tmp_path / "report")
    assert saved(bvm.load(tmp_path / "report"), tmp_path).texts == saved(result, tmp_path).texts


def test_the_page_of_failed_chains_has_only_their_traces(tmp_path):
    result = chained_report()
    failed = replace(result, posterior=replace(result.posterior, converged=False))
    assert saved(failed, tmp_path).text("figcaption") == ["The chains, after warm-up."]


def test_a_bad_path(tmp_path):
    with pytest.raises(bvm.FileError, match="writable folder"):
        report(1).save_html(tmp_path)
    with pytest.raises(bvm.ArgumentError, match="takes a path"):
        report(1).save_html(None)
