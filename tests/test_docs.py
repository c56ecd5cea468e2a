"""The manual's self-contained examples run as printed, and its links lead somewhere."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def first_example(page):
    names = {}
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL).group(1), names)
    return names


def test_the_example_of_the_losses():
    names = first_example("losses.md")
    assert names["hidden"].grad.abs().sum() > 0 and names["weight"].grad.isfinite().all()
    assert names["entropy"].shape == names["argmax"].shape == names["labels"].shape


def test_the_example_of_sampling():
    drawn = first_example("sampling.md")["from_logits"]
    assert drawn.tokens[0] == drawn.argmax[0] and (drawn.entropy > 0).all()


def test_links_and_anchors():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
                assert anchor in slugs, (page.name, name, anchor)
