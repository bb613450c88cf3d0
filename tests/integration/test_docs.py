"""The examples in the README, in docs/ and in examples/ run, and do what they say."""

import re
import runpy
import subprocess
import sys
import types

import pytest
from building.native import ROOT

import torch_cudnnrnn as cr

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if python_blocks(page)], ids=lambda page: page.name
)
def test_code_blocks_run(page, tmp_path, monkeypatch, fresh_compiler):
    monkeypatch.chdir(tmp_path)
    example = types.ModuleType("page_" + page.stem.replace("-", "_"))
    monkeypatch.setitem(sys.modules, example.__name__, example)  # torch 2.11 imports it by name
    exec("\n".join(python_blocks(page)), vars(example))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_files_exist(page):
    text = page.read_text()
    paths = [page.parent / link for link in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", text)]
    paths += [
        ROOT / name
        for name in re.findall(r"`((?:csrc|scripts|tests|examples|torch_cudnnrnn)/[\w./]+)`", text)
    ]
    assert [path for path in paths if not path.exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_headings_find_them(page):
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

    links = re.findall(r"\]\(([\w./-]*)#([\w-]+)\)", page.read_text())
    assert [link for link in links if link[1] not in anchors(page.parent / (link[0] or page))] == []


def test_the_reference_covers_the_public_names():
    reference = (ROOT / "docs/api.md").read_text()
    assert [
        name
        for module in (cr, cr.functional, cr.interop)
        for name in module.__all__
        if name not in reference
    ] == []


def run_example(name, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    assert "it/s" not in done.stderr  # no progress bar off a terminal
    assert "Python loop:" not in done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "encoding"),
    [("char_language_model.py", "utf-16"), ("slstm_language_model.py", "utf-8")],
)
def test_the_demo_learns_and_both_losses_agree(name, encoding, tmp_path):
    pytest.importorskip("tqdm")
    text = (ROOT / "README.md").read_text()
    (tmp_path / "text").write_text(text, encoding)
    printed = run_example(name, tmp_path / "text", "--steps", "40")
    assert f"{len(text):,} characters" in printed
    ours, theirs = map(float, re.findall(r"loss (\d\.\d+)", printed))
    assert ours == pytest.approx(theirs, abs=1e-3)
    assert ours < 3.7


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        ("", "utf-8"),
        ("", "cp1252"),
        *[("\ufeff", e) for e in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le")],
    ],
)
@pytest.mark.parametrize("text", ["Un café, s\u2019il vous plaît: 3 €.\nÇa va\n" * 9, "ab\n" * 50])
def test_the_demo_reads_a_text_as_windows_saves_it(text, mark, encoding, tmp_path):
    pytest.importorskip("tqdm")
    read_text = runpy.run_path(ROOT / "examples/characters.py")["read_text"]
    (tmp_path / "text").write_text(mark + text, encoding, newline="\r\n")
    assert read_text(tmp_path / "text") == text


@pytest.mark.slow
def test_the_spiking_network_learns():
    printed = run_example("spiking_network.py", "--steps", "400")
    assert min(map(float, re.findall(r"accuracy (\S+)", printed))) > 0.4  # chance is 0.1


@pytest.mark.slow
def test_the_policy_learns_to_remember():
    assert float(run_example("recurrent_policy.py").split()[-1]) > 0.95
