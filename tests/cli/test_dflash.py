"""`logitless dflash` from training to a checked kit, on a tiny model in a local folder."""

import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from drafters import SECOND, random_drafter
from integrations.tiny_models import VOCAB, character_tokenizer, save_tiny, tiny

from logitless.cli import main
from logitless.cli.dflash.options import prompts_from
from logitless.dflash import Drafter
from logitless.dflash.training import Training
from logitless.integrations.taps import TappedModel

TEXT = "The quick brown fox\njumps over the lazy dog.\n\nPack my box with five dozen liquor jugs.\n"
SHORT = ["--sequences", 8, "--batch-size", 4, "--prompt-tokens", 4, "--new-tokens", 12, "--block", 4]


def run(*arguments):
    return main(["dflash", *map(str, arguments)])


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A target, a text, a random DFlash 2 drafter and its kit."""
    root = tmp_path_factory.mktemp("dflash")
    made = SimpleNamespace(**{name: root / name for name in ("target", "text", "drafter", "kit")})
    save_tiny(made.target, num_hidden_layers=5, max_position_embeddings=128, eos_token_id=None)
    made.text.write_text(TEXT)
    sizes = {"hidden_size": 32, "vocab_size": VOCAB, "num_target_layers": 5}
    random_drafter(**SECOND | sizes).save_pretrained(made.drafter)
    options = ["--text", made.text, "--windows", 2, "--prompt-tokens", 8, "--new-tokens", 72]
    assert run("kit", made.target, made.drafter, "--out", made.kit, "--dtype", "float32", *options) == 0
    return made


def train(made, out, *options):
    return run("train", made.target, "--text", made.text, "--out", out, *SHORT, *options)


def checked(capsys, target, kit, *options):
    capsys.readouterr()
    status = run("check", target, kit, "--json", "--seconds", 0, *options)
    report = json.loads(capsys.readouterr().out)
    failed = {name for name, finding in report["findings"].items() if not finding["passed"]}
    assert status == bool(failed) == (not report["passed"])
    return report, failed


def edit_json(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))


def test_train_pack_kit_and_check(made, tmp_path, capsys):
    target, drafter, kit = shutil.copytree(made.target, tmp_path / "target"), tmp_path / "d", tmp_path / "k"
    assert train(made, drafter, "--steps", 100, "--learning-rate", 0.01, "--layers", 1) == 0
    assert re.search(r"100/100.*loss [\d.]+, plain drafts kept", capsys.readouterr().err)
    assert {path.name for path in drafter.iterdir()} == {"config.json", "model.safetensors"}
    assert run("pack", target, drafter) == 0
    seen = ["--text", made.text, "--windows", 8, "--prompt-tokens", 4, "--new-tokens", 12]
    assert run("kit", target, drafter, "--out", kit, "--dtype", "float32", *seen) == 0
    report, failed = checked(capsys, target, kit)  # finds the sidecar
    assert not failed
    assert report["findings"]["chosen drafts kept: ours"]["value"] > 1.5  # chance gives about 0.01
    assert report["findings"]["block rows: error"]["value"] > 1e-3


def test_an_interrupted_run_resumes_exactly(made, tmp_path, monkeypatch, capsys):
    options = ["--steps", 7, "--save-every", 3, "--temperature", 0, 0.8, "--anchors", 5, "--device", "cpu"]
    assert train(made, tmp_path / "whole", *options) == 0
    step = Training.step

    def interrupted(training):
        if training.steps_done == 5:
            raise KeyboardInterrupt
        return step(training)

    with monkeypatch.context() as patched:
        patched.setattr(Training, "step", interrupted)
        assert train(made, tmp_path / "parts", *options) == 130
    for out, extra, message in (
        ("parts", [], "holds an unfinished run"),
        ("parts", ["--resume", "--layers", 3], "was trained with num_hidden_layers 2, not 3"),
        ("whole", [], "already holds a model"),
        ("whole", ["--resume"], "nothing to resume"),
    ):
        assert train(made, tmp_path / out, *options, *extra) == 2
        assert message in capsys.readouterr().err
    made.text.with_name("saved").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert train(made, tmp_path / "parts", *options, "--resume", "--text", made.text.with_name("saved")) == 0
    whole, parts = (Drafter.from_pretrained(tmp_path / name).state_dict() for name in ("whole", "parts"))
    torch.testing.assert_close(parts, whole, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--new-tokens", 200], "204 tokens are more than the 128 positions"),
        (["--prompt-tokens", 100], "the text has 87 tokens"),
        (["--taps", 4], "from 0 to 3"),
        (["--batch-size", 9], "too few"),
        (["--steps", 4, "--learning-rate", 1e30], "diverged"),
    ],
)
def test_a_bad_request_writes_no_drafter(made, tmp_path, capsys, options, message):
    assert train(made, tmp_path, *options) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "config.json").exists()


def test_prompts_keep_special_tokens_as_text():
    prompts = prompts_from("a</s>b", character_tokenizer(), 1, 6, 0)
    assert prompts.tolist() == [[ord(character) + 3 for character in "a</s>b"]]


def test_a_continuation_ends_after_its_stop_token():
    model, prompts = tiny(eos_token_id=None).eval(), torch.tensor([[5, 6], [7, 8]])
    free = TappedModel(model).continued(prompts, 6, 0.0)
    model.generation_config.eos_token_id = [stop := int(free.tokens[0, 4])]
    expected = [row.index(stop) + 3 if stop in row else 8 for row in free.tokens[:, 2:].tolist()]
    assert TappedModel(model).continued(prompts, 6, 0.0).lengths.tolist() == expected
    assert free.lengths.tolist() == [8, 8] and expected[0] < 8


def test_the_kit_is_in_the_published_layout(made):
    """Read without our reader, and recomputed by transformers and the reference implementation."""
    oracle = pytest.importorskip("dflash.model")
    from transformers import AutoModelForCausalLM

    def read(name, kind):
        return torch.from_numpy(np.fromfile(made.kit / f"w1.{name}", kind).astype("f4"))

    index = json.loads((made.kit / "kit.json").read_text())
    expected = {"windows": [0, 1], "window": 80, "hidden": 32, "block": 4, "layers": [0, 2], "starts": 8}
    assert index == index | expected | {"rows": 64, "length": {"0": 80, "1": 80}}
    ids, own, starts = (read(f"{name}.u32", "<u4").long() for name in ("ids", "own", "starts"))
    assert starts.tolist() == [s for s in [*range(0, 79, 12), *range(6, 79, 12)] if ids[s + 1] == own[s]]

    target = AutoModelForCausalLM.from_pretrained(made.target).requires_grad_(False)
    output, taps = target(ids[None], output_hidden_states=True), read("taps.f16", "<f2").view(2, 80, 32)
    assert torch.equal(output.logits[0].argmax(1), own)
    torch.testing.assert_close(taps, torch.cat(output.hidden_states[1:4:2]), atol=1e-3, rtol=1e-3)

    theirs = oracle.DFlash2DraftModel.from_pretrained(made.drafter, use_kernels=False).requires_grad_(False)
    joined, anchor = torch.cat([*taps], 1)[None], int(starts[2]) + 1
    rows = theirs(
        target_hidden=joined[:, :anchor],
        noise_embedding=target.get_input_embeddings().weight[[int(ids[anchor]), 3, 3, 3]][None],
        position_ids=torch.arange(anchor + 4)[None],
    )
    features = theirs.hidden_norm(theirs.fc(joined[0, :64]))
    values = theirs.layers[0].self_attn.v_proj(features).view(64, 2, 32).transpose(0, 1)
    for ours, truth in (
        (read("hidden.f32", "<f4").view(8, 4, 32)[2], rows[0]),
        (read("target.f32", "<f4").view(64, 32), features),
        (read("value0.f32", "<f4").view(2, 64, 32), values),
    ):
        torch.testing.assert_close(ours, truth, atol=1e-4, rtol=0)
    path = theirs.propose(rows[:, 1:], ids[anchor, None], target.lm_head, 0.0)[0]
    assert read("drafts.u32", "<u4").view(-1, 3)[2].tolist() == path[0].tolist()


def test_the_drafter_that_made_a_kit_matches_it(made, capsys):
    options = ["--drafter", made.drafter, "--host", "--limit", 9, "--drafts"]
    report, failed = checked(capsys, made.target, made.kit, *options)
    values = {name: finding["value"] for name, finding in report["findings"].items()}
    assert not failed and report["anchors"] == len(report["drafts"]) == 18 and report["path"] == "portable"
    assert values["block rows: error"] < 1e-5 and values["chosen tokens: share equal"] == 1
    assert {f"head on {n} rows: error" for n in (2, 8, 15, 16)} < values.keys()
    assert len(report["microseconds"]) == 5
    assert run("check", made.target, made.kit, "--seconds", 0, *options) == 0
    printed = capsys.readouterr().out
    assert printed.count("kit chosen") == 18 and printed.endswith("\npass\n")


def test_check_says_what_a_poor_shortlist_costs(made, capsys):
    _, failed = checked(capsys, made.target, made.kit, "--drafter", made.drafter, "--head-rows", 20)
    assert "plain tokens: share equal" in failed and "block rows: error" not in failed


@pytest.mark.parametrize(
    ("fault", "caught_by", "unmoved"),
    [
        ("tap off by one", "target's taps: error", "keys: error"),
        ("wrong rotary base", "keys: lowest cosine", "values: lowest cosine"),
        ("dropped selector", "selector's changes: share made", "plain tokens: share equal"),
        ("wrong scale", "block rows: error", "block rows: lowest cosine"),
        ("NaN", "non-finite rows", "keys: error"),
    ],
)
def test_check_catches(made, tmp_path, monkeypatch, capsys, fault, caught_by, unmoved):
    drafter, taps = Drafter.from_pretrained(made.drafter).requires_grad_(False), TappedModel.decoding_taps
    if fault == "tap off by one":
        monkeypatch.setattr(TappedModel, "decoding_taps", lambda m, ids, at: taps(m, ids, [at[0], at[1] + 1]))
    drafter.candidate_selector.successor_codebook *= fault != "dropped selector"
    drafter.norm.weight *= {"wrong scale": 1.1, "NaN": torch.nan}.get(fault, 1)
    drafter.save_pretrained(tmp_path)
    if fault == "wrong rotary base":
        edit_json(tmp_path / "config.json", lambda config: config.update(rope_theta=1e6))
    _, failed = checked(capsys, made.target, made.kit, "--drafter", tmp_path, "--host")
    assert caught_by in failed and unmoved not in failed


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("w1.taps.f16", lambda data: data[:-2], "w1.taps.f16 has 10,238 bytes"),
        ("w0.key0.f32", lambda data: data * 2, "w0.key0.f32 has 32,768 bytes"),
        ("w0.starts.u32", lambda data: b"\x4f\0\0\0" + data[4:], "w0.starts.u32 holds 79"),
        ("w1.ids.u32", lambda data: b"\xff" * 4 + data[4:], "w1.ids.u32 holds 4294967295"),
        ("w0.hidden.f32", lambda data: b"\xff" * 4 + data[4:], "w0.hidden.f32 holds NaN"),
        ("kit.json", {"layers": [1, 3]}, "kit.json has layers [1, 3], but"),
        ("kit.json", {"windows": [0, 7]}, "w7.starts.u32 is missing"),
        ("kit.json", {"window": 10**12}, "w0.taps.f16 has 10,240 bytes"),
        ("kit.json", {"length": {"0": 81}}, "kit.json: length must be"),
        ("kit.json", {"version": 2}, "kit.json is version 2"),
        ("kit.json", {"target_fingerprint": "0"}, "kit.json is for another target"),
    ],
)
def test_a_bad_kit_is_refused(made, tmp_path, capsys, name, edit, message):
    path = shutil.copytree(made.kit, tmp_path / "kit") / name
    if callable(edit):
        path.write_bytes(edit(path.read_bytes()))
    else:
        edit_json(path, lambda index: index.update(edit))
    assert run("check", made.target, path.parent, "--drafter", made.drafter) == 2
    assert message in capsys.readouterr().err


def test_a_kit_from_another_writer(made, tmp_path, capsys):
    kit = shutil.copytree(made.kit, tmp_path / "kit")
    for path in kit.glob("w1.*"):
        path.rename(kit / path.name.replace("w1", "w41"))
    (kit / "w41.target.f32").unlink()
    index = {
        "windows": [41],
        "window": 80,
        "hidden": 32,
        "block": 4,
        "layers": [0, 2],
        "starts": 8,
        "rows": 64,
    }
    (kit / "kit.json").write_text(json.dumps(index), encoding="utf-8-sig")
    assert not checked(capsys, made.target, kit, "--drafter", made.drafter, "--host")[1]


def test_pack_refuses_before_reading_weights(made, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("logitless.cli.dflash.options.load_model", lambda *_: pytest.fail("it was loaded"))
    random_drafter().save_pretrained(tmp_path)
    for arguments, message in (
        ([made.target, tmp_path], "another target, with depth 4, not 5; width 64, not 32"),
        ([made.target, made.drafter, "--out", made.target / "model.safetensors"], "will not be replaced"),
        ([made.target, made.target], "config.json: its architecture is"),
        (["someone/model", made.drafter], "say where the sidecar goes"),
    ):
        assert run("pack", *arguments) == 2
        assert message in capsys.readouterr().err
