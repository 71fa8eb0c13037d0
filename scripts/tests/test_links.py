"""The pages link to what exists, and reports/ holds no plot that no page shows."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from scripts.common import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES += sorted(ROOT.glob("reports/**/*.md"))
FENCED_CODE = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page: Path) -> str:
    return FENCED_CODE.sub("", page.read_text("utf-8"))


def links(page: Path) -> list[tuple[Path, str]]:
    """The file and the anchor of each relative link."""
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    targets = map(urlsplit, re.findall(r"\]\(([^)\s]+)[^)]*\)", text))
    return [
        ((page.parent / unquote(it.path)).resolve() if it.path else page, it.fragment)
        for it in targets
        if not it.scheme
    ]


def anchors(page: Path) -> set[str]:
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}


@each_page
def test_relative_links_resolve(page):
    for file, anchor in links(page):
        assert file.exists(), f"{file} does not exist"
        if anchor and file.suffix == ".md":
            assert anchor in anchors(file), f"{file} has no heading for #{anchor}"


@each_page
def test_named_scripts_exist(page):
    text = page.read_text("utf-8")
    files = re.findall(r"\bscripts/[\w/]+\.(?:py|sh|txt)\b", text)
    files += [f"{it.replace('.', '/')}.py" for it in re.findall(r"-m (scripts(?:\.\w+)+)", text)]
    assert [file for file in files if not (ROOT / file).exists()] == []


def test_every_plot_is_shown():
    shown = {file for page in PAGES for file, _ in links(page)}
    assert set(ROOT.glob("reports/**/*.svg")) - shown == set()
