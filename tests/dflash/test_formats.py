"""Files of version 1 keep their meaning."""

from pathlib import Path

import torch
from drafters import FixtureModel

from logitless.dflash import Drafter, DrafterConfig
from logitless.dflash.check import Anchor, check_kit
from logitless.dflash.choice import Chooser
from logitless.dflash.context import PortableContext
from logitless.dflash.kit import open_kit
from logitless.dflash.training import Recipe, Training
from logitless.files import read_header

FIXTURES = Path(__file__).parents[1] / "fixtures" / "dflash"


def test_the_stored_sidecar_matches_the_stored_kit():
    model, kit = FixtureModel(), open_kit(FIXTURES / "kit")
    drafter = Drafter.from_pretrained(FIXTURES / "dflash.sidecar").beside(model.target)
    context = PortableContext(drafter, model.target.embedding, 1, kit.window)
    verdict = check_kit(kit, drafter, context, Chooser(drafter, model.target), model.taps)
    cosines = [finding.value for finding in verdict.findings if "cosine" in finding.name]
    assert len(cosines) == 3 and min(cosines) > 0.9  # four bits are coarse for so small a drafter
    assert [(anchor.position, anchor.own) for anchor in verdict.anchors[:2]] == [
        (1, [11, 10, 5]),
        (13, [7, 6, 1]),
    ]


def test_the_stored_training_resumes():
    path = FIXTURES / "training.state"
    settings = read_header(path).details["settings"]
    recipe = Recipe(**{name: settings.pop(name) for name in Recipe.__annotations__})
    training = Training.resumed(FixtureModel(4), DrafterConfig(**settings), recipe, path)
    assert training.steps_done == 2
    torch.testing.assert_close(training.step().loss, torch.tensor(3.3326), atol=1e-3, rtol=0)


def test_kept_drafts_stop_at_a_miss_and_at_the_end_of_the_text():
    anchor = Anchor(0, 5, 9, [1, 2, 3], [1, 2, 3, 4], [1, 7, 3, 4], [0, 2, 3, 4], [])
    assert [anchor.kept(series) for series in ("chosen", "plain", "kit_chosen")] == [3, 1, 0]
