"""The manual's self-contained example runs as printed."""

import re
from pathlib import Path


def test_the_example_of_the_losses():
    page = (Path(__file__).parents[1] / "docs" / "losses.md").read_text()
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL).group(1), names)
    assert names["hidden"].grad.abs().sum() > 0 and names["weight"].grad.isfinite().all()
    assert names["entropy"].shape == names["argmax"].shape == names["labels"].shape
