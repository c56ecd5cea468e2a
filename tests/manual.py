"""The manual's pages, and the code in them."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


class Example(NamedTuple):
    place: str  # the page and the anchor of its section
    code: str


def anchor(heading):
    return re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")


def sections(page):
    """Each heading's anchor, and the text under it."""
    _, *parts = re.split(r"(?:\A|\n\n)#+ (.*)", page.read_text(encoding="utf-8"))
    return list(zip(map(anchor, parts[::2]), parts[1::2], strict=True))


EXAMPLES = [
    Example(f"{page.name}#{name}", code)
    for page in PAGES
    for name, text in sections(page)
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL)
]
