"""Every Python example in the README and the docs runs. A page's examples share a namespace, and run in order."""

import inspect
import re
from pathlib import Path

import pytest
import torch

import torchbvm
from torchbvm.diagnostics import symptoms, wording

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text("utf-8"))], ids=lambda p: p.name
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    with torch.random.fork_rng(devices=[]):
        for example in EXAMPLE.finditer(text):
            # Padded, so that a traceback gives the line in the page.
            exec(compile("\n" * text.count("\n", 0, example.start(1)) + example[1], page, "exec"), namespace)


def test_every_finding_is_in_the_manual():
    source = "".join(map(inspect.getsource, (symptoms, wording)))
    names = re.findall(r'(?:yield |Finding\(\s*|append\(\()"(\w+)", ', source)
    codes = {wording._CODES.get(name, name) for name in names}
    findings = (ROOT / "docs" / "report.md").read_text("utf-8").partition("## Findings")[2].partition("\n## ")[0]
    assert set(re.findall(r"^\| `(\w+)` \|", findings, re.MULTILINE)) == codes != set()


def test_the_reference_has_every_public_name():
    listed = set(re.findall(r"^::: (\S+)$", (ROOT / "docs" / "api.md").read_text("utf-8"), re.MULTILINE))
    for package in [torchbvm, *filter(inspect.ismodule, (getattr(torchbvm, name) for name in torchbvm.__all__))]:
        assert package.__name__ in listed
        for name in package.__all__:
            # mkdocstrings takes such a function for the module of the same name, and leaves it out.
            if getattr(getattr(package, name), "__module__", None) == f"{package.__name__}.{name}":
                assert f"{package.__name__}.{name}.{name}" in listed


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\(docs/([\w-]+\.md)", PAGES[0].read_text("utf-8")))
    assert linked >= {page.name for page in PAGES[1:]} - {"index.md", "api.md"}
