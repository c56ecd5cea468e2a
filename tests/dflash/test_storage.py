"""Checkpoints and sidecars: what is read, and what is refused."""

import json
from pathlib import Path

import pytest
import torch
from drafters import SECOND, random_drafter, random_target, tiny_config
from safetensors.torch import load_file, save_file

from logitless.dflash import Drafter, DrafterConfig
from logitless.dflash.storage import SIDECAR, packed, save_sidecar
from logitless.files import Header, read_header, write_tensors

QWEN3_8B = {
    "architectures": ["DFlashDraftModel"],
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 5,
    "num_target_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "rope_theta": 1000000,
    "rope_scaling": None,
    "use_sliding_window": False,
    "sliding_window": None,
    "block_size": 16,
    "dflash_config": {"mask_token_id": 151669, "target_layer_ids": [1, 9, 17, 25, 33]},
}
QWEN3_27B = {name: value for name, value in QWEN3_8B.items() if name != "rope_theta"} | {
    "architectures": ["DFlash2DraftModel"],
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_target_layers": 64,
    "vocab_size": 248320,
    "rope_parameters": {"rope_theta": 10000000, "rope_type": "default"},
    "layer_types": ["sliding_attention"] * 5,
    "use_sliding_window": True,
    "sliding_window": 2048,
    "is_causal": False,
    "dflash_config": {"mask_token_id": 248070, "target_layer_ids": [5, 19, 33, 47, 61], "block_size": 8}
    | {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16},
}


@pytest.fixture
def folder(tmp_path):
    random_drafter(**SECOND).save_pretrained(tmp_path)
    return tmp_path


@pytest.fixture
def no_reading(monkeypatch):
    monkeypatch.setattr(Header, "tensors", lambda *_: pytest.fail("tensors were read"))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (QWEN3_8B, (1_048_626_432, 16, 1e6, (False, None))),
        (QWEN3_27B, (1_924_404_480, 8, 1e7, (False, 2048))),
    ],
)
def test_the_published_drafters_shapes(content, expected):
    config = DrafterConfig.from_published(content, Path("config.json"))
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in Drafter(config).parameters())
    assert (count, config.block_size, config.rope_theta, config.visibility(4)) == expected


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("target_layer_ids", None, "lacks target_layer_ids"),
        ("target_layer_ids", [0, 3], "target_layer_ids must be a list of layers from 0 to 2"),
        ("target_layer_ids", [0, 1, 2], r"fc.weight is \[64, 128\] but should be \[64, 192\]"),
        ("rope_theta", None, "lacks rope_theta"),
        ("rope_theta", "1e4", "rope_theta must be a positive number"),
        ("rope_scaling", {"type": "yarn"}, "rope_type is 'yarn'"),
        ("rope_parameters", {"rope_type": "llama3"}, "rope_type is 'llama3'"),
        ("sample_from_anchor", True, "sample_from_anchor is True"),
        ("selector_rank", None, "lacks selector_rank"),
        ("architectures", ["Qwen3ForCausalLM"], "its architecture is"),
        ("layer_types", ["linear_attention"] * 2, "layer_types must be"),
        ("mask_token_id", 211, "mask_token_id must be an integer from 0 to 210"),
        ("head_dim", [32], "head_dim must be an integer"),
        ("is_causal", "false", "is_causal must be true or false"),
        ("num_key_value_heads", 3, "a divisor of num_attention_heads"),
        ("num_hidden_layers", 10**7, "num_hidden_layers must be"),
        ("intermediate_size", 2**24, r"mlp\S+ is .* but should be"),
    ],
)
def test_a_bad_config_is_refused(folder, no_reading, name, value, message):
    content = json.loads((folder / "config.json").read_text())
    (content["dflash_config"] if name in content["dflash_config"] else content)[name] = value
    (folder / "config.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match=message) as error:
        Drafter.from_pretrained(folder)
    assert "config.json" in str(error.value) and str(folder) in str(error.value)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.update(d2t=torch.ones(3)), "has unknown tensors: d2t"),
        (lambda tensors: tensors.pop("norm.weight"), "lacks tensors: norm.weight"),
        (lambda tensors: tensors.update({"norm.weight": torch.ones(64).int()}), "norm.weight is torch.int32"),
    ],
)
def test_other_tensors_are_refused(folder, no_reading, edit, message):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ValueError, match=f"model.safetensors:? {message}"):
        Drafter.from_pretrained(folder)


def test_an_unknown_setting_is_pointed_out():
    content = tiny_config().published()
    content["dflash_config"]["sinks"] = True
    with pytest.warns(UserWarning, match="ignoring sinks"):
        DrafterConfig.from_published(content, Path("config.json"))


def test_a_hub_name_fetches_the_config_first(folder, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda _, allow_patterns: asked.append(allow_patterns) or folder
    )
    assert Drafter.from_pretrained("someone/drafter").config == tiny_config(**SECOND)
    assert asked == [["config.json"], ["config.json", "model.safetensors"]]


def test_saving_never_replaces_a_target(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3"}')
    with pytest.raises(ValueError, match="holds a model that is not a drafter"):
        random_drafter().save_pretrained(tmp_path)


def test_an_interrupted_save_leaves_the_old_drafter(folder, monkeypatch):
    def interrupted(tensors, path, metadata):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    before = {path: path.read_bytes() for path in folder.iterdir()}
    monkeypatch.setattr("safetensors.torch.save_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        random_drafter(block_size=6).save_pretrained(folder)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def sidecar_at(path, bits=4):
    drafter = random_drafter(**SECOND, intermediate_size=80, attention_bias=True).bfloat16()
    sidecar = packed(drafter, random_target(drafter.config), bits)
    save_sidecar(sidecar, path)
    return drafter, sidecar


@pytest.mark.parametrize(("bits", "error"), [(8, 0.01), (4, 0.1)])
def test_a_sidecar_holds_the_drafter_in_few_bits(tmp_path, bits, error):
    drafter, sidecar = sidecar_at(tmp_path / "dflash.sidecar", bits)
    read = Drafter.from_pretrained(tmp_path, device=drafter.device)
    torch.testing.assert_close(read.state_dict(), sidecar.state_dict(), atol=0, rtol=0)
    for (name, ours), (_, original) in zip(read.half().projections(), drafter.projections(), strict=True):
        assert (ours.matrix.dense() - original.weight).norm() < error * original.weight.norm()
        wide = name == "fc" or name.endswith(("_projection", "down_proj"))  # 80 is no multiple of 32
        assert ours.bits == (8 if wide else bits)
    for refused in (lambda: read.save_pretrained(tmp_path), lambda: packed(read, None, 4)):
        with pytest.raises(ValueError, match="packed"):
            refused()


@pytest.mark.parametrize("fault", ["truncated", "version", "config", "scales"])
def test_a_bad_sidecar_is_refused(tmp_path, request, fault):
    sidecar_at(path := tmp_path / "a.sidecar")
    header = read_header(path)
    tensors, details = header.tensors(), header.details
    details["config"]["head_dim"] //= 1 + (fault == "config")
    tensors["fc.scales"] = tensors["fc.scales"][fault == "scales" :]
    write_tensors(path, tensors, SIDECAR._replace(version=1 + (fault == "version")), details)
    if fault == "truncated":
        path.write_bytes(path.read_bytes()[:-1])
    request.getfixturevalue("no_reading")
    message = {"truncated": "is truncated", "version": "is version 2"}.get(fault, "but should be")
    with pytest.raises(ValueError, match=f"a.sidecar.* {message}"):
        Drafter.from_pretrained(path)


def test_weights_that_are_not_finite_are_not_packed():
    drafter = random_drafter()
    drafter.fc.weight[3, 4] = torch.nan
    with pytest.raises(ValueError, match=r"fc\.weight holds NaN"):
        packed(drafter, random_target(drafter.config), 4)
