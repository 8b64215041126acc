"""Every Python example in the README and the docs runs. A page's examples share a namespace, and run in order."""

import inspect
import re
from pathlib import Path

import pytest
import torch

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
