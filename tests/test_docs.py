"""Every snippet of the README and the manual runs. Rust blocks are doctests: see crates/unpad/src/manual.rs."""

import re
from pathlib import Path

import pytest
import torch
from support import run_python

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*).*\n((?:.*\n)*?)```$", re.MULTILINE)
NEEDS_GPU = "<!-- needs a GPU -->"
NEEDS_KERAS = "<!-- needs Keras -->"
NEEDS_LIBRARIES = "<!-- needs the libraries -->"


def pages_with(language):
    return [pytest.param(page, id=page.name) for page in PAGES if f"```{language}" in page.read_text("utf-8")]


def program(text):
    """The Python blocks of a page, each on the lines that it has there."""
    code = ""
    for block in BLOCK.finditer(text):
        if block[1] == "python":
            code += "\n" * (text.count("\n", 0, block.start(2)) - code.count("\n")) + block[2]
    return code


@pytest.mark.parametrize("page", pages_with("python"))
def test_the_python_blocks_of_a_page_run_as_one_program(page, tmp_path):
    text = page.read_text("utf-8")
    if NEEDS_GPU in text and not torch.cuda.is_available():
        pytest.skip("no GPU")
    if NEEDS_KERAS in text:
        pytest.skip("`make test-keras` runs this page")
    if NEEDS_LIBRARIES in text:
        pytest.skip("`make test-libraries` runs this page")
    assert program(text).strip()
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text(program(text), "utf-8")
    run_python(f"import os, runpy; os.chdir({str(tmp_path)!r}); runpy.run_path({str(script)!r}, run_name='__main__')")


@pytest.mark.parametrize("page", pages_with("rust"))
def test_a_page_with_rust_blocks_is_a_doctest(page):
    sources = "".join(path.read_text("utf-8") for path in ROOT.glob("crates/*/src/**/*.rs"))
    assert f'{page.relative_to(ROOT).as_posix()}"' in sources, "add it to crates/unpad/src/manual.rs"
