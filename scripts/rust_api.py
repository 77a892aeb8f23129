"""Prints the public API of crates, given their folders of rustdoc's HTML.

Unlike rustdoc's JSON, the HTML is there on stable Rust. The `HOMES` must be documented beside them.
"""

import html
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# The automatic traits that are promised. Compilers differ in which others they list.
AUTOMATIC = re.compile(r" !?(Send|Sync) for ")
# Where the items are defined that the stable crates only publish.
HOMES = ("unpad_model", "unpad_formats")


def plain(markup: str) -> str:
    markup = re.sub(r"<summary.*?</summary>|<a href=\"#\" class=\"tooltip\".*?</a>", "", markup, flags=re.DOTALL)
    text = html.unescape(re.sub(r"<.*?>", "", re.sub(r"</?div.*?>", " ", markup)))
    return " ".join(re.sub(r"//.*", "", text).split()).replace("( ", "(").replace(", )", ")")


def declarations(page: str) -> Iterator[str]:
    """An item, its inherent methods and its trait implementations."""
    yield plain(re.findall(r'<pre class="rust item-decl">(.*?)</pre>', page, re.DOTALL)[0])
    lines = set()
    for section in page.split('<h2 id="')[1:]:
        name = section.partition('"')[0]
        owner = ""
        for level, markup in re.findall(r'<h([34]) class="code-header">(.*?)</h\1>', section, re.DOTALL):
            line = plain(markup)
            owner = line if level == "3" else owner
            if name == "implementations" and level == "4":
                lines.add(f"{owner}: {line}")
            elif name in ("trait-implementations", "implementors", "foreign-impls"):
                if level == "3" or line.startswith("type "):
                    lines.add(line if level == "3" else f"{owner}: {line}")
            elif name == "synthetic-implementations" and AUTOMATIC.search(line):
                lines.add(line)
    yield from sorted(lines)


def page_of(crate: Path, link: str) -> str:
    """That in the crate which defines the item, where it is written as in the source."""
    own = (crate / link).read_text("utf-8")
    if f'href="../src/{crate.name}/' in own.partition("item-decl")[0]:
        return own
    pages = (path.read_text("utf-8") for home in HOMES for path in crate.with_name(home).rglob(link))
    return next(page for page in pages if "item-decl" in page)


def main() -> None:
    for crate in map(Path, sys.argv[1:]):
        for markup in re.findall(r'id="reexport\..*?<code>(.*?)</code>', (crate / "index.html").read_text("utf-8")):
            print(f"{crate.name}: {plain(markup)}")
        index = (crate / "all.html").read_text("utf-8")
        for name, link in sorted((n, link) for link, n in re.findall(r'<li><a href="([^"#]+)">(.*?)</a></li>', index)):
            print(f"{crate.name}::{name}", *declarations(page_of(crate, link)), sep="\n    ")


if __name__ == "__main__":
    main()
