"""The manual's code and the examples run as printed.

A page's Python blocks run in order, in one namespace. `<!-- needs: gpu -->` on the line before a
block runs it only on a GPU; with `<!-- needs: server -->` it is only compiled.
"""

import re
import runpy
from dataclasses import fields
from pathlib import Path

import pytest
import torch

import blade_opt
from blade_opt.config import resolve_config
from tests.support import engine_calls, report

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")])
_BLOCK = re.compile(r"^(?:<!-- needs: (\w+) -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    """What each needs, and its text, padded so that tracebacks give the page's line numbers."""
    text = page.read_text(encoding="utf-8")
    return [
        (found[1], "\n" * text.count("\n", 0, found.start(3)) + found[3])
        for found in _BLOCK.finditer(text)
        if found[2] == language
    ]


def having(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@having("python")
def test_python_blocks(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for needs, text in blocks(page, "python"):
        assert needs in (None, "gpu", "server")
        code = compile(text, str(page), "exec")
        if needs is None or (needs == "gpu" and torch.cuda.is_available()):
            exec(code, namespace)


@having("yaml")
def test_yaml_blocks(page, tmp_path):
    for _, text in blocks(page, "yaml"):
        (tmp_path / "blade.yaml").write_text(text, encoding="utf-8")
        assert resolve_config(tmp_path / "blade.yaml", {}) != blade_opt.Config()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = _BLOCK.sub("", page.read_text(encoding="utf-8"))
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_every_option_is_described():
    text = (ROOT / "docs" / "config.md").read_text(encoding="utf-8")
    assert [
        each.name for each in fields(blade_opt.Config) if f"| `{each.name}` |" not in text
    ] == []


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_examples(example, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [str(example)])
    fast = runpy.run_path(str(example), run_name="__main__")["fast"]
    assert engine_calls(fast) > 0 and report(fast)["fallback_calls"] == 0
