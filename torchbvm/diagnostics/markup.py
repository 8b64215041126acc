"""A report as HTML. It is built as a tree, so that all text is escaped on the way out."""

import base64
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple
from xml.etree.ElementTree import Element, tostring

from torchbvm.diagnostics.rendering import Heading, Labelled, Numbered, Section, Table, Verdict, sections

if TYPE_CHECKING:
    from torchbvm.diagnostics.report import Report

# Text takes its colour from the notebook, and every tint is translucent, so that any theme will do.
_STYLE = """
.torchbvm { line-height: 1.45; max-width: 72em; overflow-wrap: anywhere; }
.torchbvm > * { margin: 0 0 1em; }
.torchbvm .heading { font-weight: 600; }
.torchbvm .table { overflow-x: auto; }
.torchbvm table { border-collapse: collapse; table-layout: auto; margin: 0; color: inherit; font: inherit; }
.torchbvm table :is(th, td) { padding: .25em .7em; text-align: right; white-space: nowrap;
  border-bottom: 1px solid #8884; font-variant-numeric: tabular-nums; }
.torchbvm table th { font-weight: 600; border-bottom-color: #888; }
.torchbvm table tr > :first-child { text-align: left; }
.torchbvm .verdict { padding: .6em .9em; border-left: 5px solid #888; background: #8882; }
.torchbvm .trustworthy { border-color: #2a5; background: #2a52; }
.torchbvm .marginal { border-color: #e90; background: #e902; }
.torchbvm .unreliable { border-color: #e43; background: #e432; }
.torchbvm dl { display: grid; grid-template-columns: fit-content(40%) 1fr; gap: .2em 1.2em; }
.torchbvm dl > :is(dt, dd) { float: none; width: auto; margin: 0; padding: 0; }
.torchbvm dt { font-weight: 600; }
.torchbvm li + li { margin-top: .4em; }
.torchbvm img { max-width: 100%; margin-top: .4em; display: block; }
"""
_PAGE_STYLE = """
html { color-scheme: light dark; font: 15px system-ui, sans-serif; }
body { max-width: 72em; margin: 2em auto; padding: 0 1em; }
"""
_NOTHING_FETCHED = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


class Picture(NamedTuple):
    png: bytes
    width: int  # in a browser's pixels
    caption: str


def fragment(report: "Report") -> str:
    """For a notebook."""
    return _written(_element("div", _element("style", _STYLE), _body(report, ())))


def page(report: "Report", pictures: Iterable[Picture]) -> str:
    """A whole document, which needs no other file."""
    head = _element(
        "head",
        Element("meta", charset="utf-8"),
        Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        Element("meta", {"http-equiv": "Content-Security-Policy"}, content=_NOTHING_FETCHED),
        _element("title", f"{report.problem.model_name}: {report.verdict}"),
        _element("style", _PAGE_STYLE + _STYLE),
    )
    return f"<!DOCTYPE html>\n{_written(_element('html', head, _element('body', _body(report, pictures)), lang='en'))}"


def _body(report: "Report", pictures: Iterable[Picture]) -> Element:
    # A notebook's MathJax would take what lies between two dollar signs for a formula.
    kind = "torchbvm tex2jax_ignore mathjax_ignore"
    return _element("div", *map(_section, sections(report)), *map(_figure, pictures), kind=kind)


def _section(section: Section) -> Element:
    match section:
        case Heading(text):
            return _element("p", text, kind="heading")
        case Table(rows):
            head = _element("thead", _row("th", rows[0]))
            body = _element("tbody", *(_row("td", row) for row in rows[1:]))
            return _element("div", _element("table", head, body), kind="table")
        case Verdict(verdict, meaning):
            word = _element("strong", f"Verdict: {verdict.upper()}. ")
            return _element("p", word, _element("span", meaning), kind=f"verdict {verdict}")
        case Labelled(lines):
            return _element("dl", *(_element(*cell) for line in lines for cell in zip(("dt", "dd"), line, strict=True)))
        case Numbered(items):
            return _element("ol", *(_element("li", item) for item in items))


def _row(tag: str, cells: Iterable[str]) -> Element:
    return _element("tr", *(_element(tag, cell) for cell in cells))


def _figure(picture: Picture) -> Element:
    source = f"data:image/png;base64,{base64.b64encode(picture.png).decode()}"
    image = Element("img", src=source, alt=picture.caption, width=str(picture.width))
    return _element("figure", _element("figcaption", picture.caption), image)


def _element(tag: str, *content: Element | str, kind: str = "", **attributes: str) -> Element:
    """It holds text or other elements. ``kind`` is its class."""
    element = Element(tag, attributes | ({"class": kind} if kind else {}))
    element.text = "".join(part for part in content if isinstance(part, str))
    element.extend([part for part in content if isinstance(part, Element)])
    return element


def _written(element: Element) -> str:
    return tostring(element, encoding="unicode", method="html")
