"""Converting plain modules and transformers' models, training them with Trainer, and the way back."""

import copy

import pytest
import torch
from counter.models import Net, loss_of, snapshot
from integrations.tiny_models import VOCAB, tiny
from judging import assert_same_bits
from torch import nn
from transformers import Trainer, TrainingArguments

import logitless
from logitless import counter
from logitless.counter import checkpoint, codes
from logitless.files import read_header

IDS = torch.randint(3, VOCAB, (8, 9), generator=torch.Generator().manual_seed(0))


def test_a_row_becomes_its_ternary_form_and_the_loss_is_reported():
    model = nn.Sequential(nn.Linear(5, 2))
    dense, bias = torch.tensor([[0.9, -0.1, 0.25, -1.1, 0.0], [0.0] * 5]), model[0].bias
    model[0].weight.data = dense
    report = counter.convert(model)
    value, rest = codes.decode(codes.unpack(model[0].matrix.codes, 5), 11)
    assert value.tolist() == [[1, 0, 0, -1, 0], [0] * 5] and rest[0].tolist() == [-1, -1, 3, -1, 0]
    assert model[0].bias is bias and model[0].matrix.scale.tolist() == pytest.approx([1, 0.7 * 0.3**0.5])
    assert report.converted["0.weight"].error == pytest.approx(
        ((model[0].weight - dense).norm() / dense.norm()).item()
    )
    assert "21% to 21%" in str(report)


def test_what_stays_dense_and_why():
    def linear(out=8):
        return nn.Linear(8, out)

    moe = nn.ModuleDict(
        {"gate": linear(2), "experts": nn.ModuleList([linear(), linear().requires_grad_(False)])}
    )
    parts = {
        "words": nn.Embedding(50, 8),
        "moe": moe,
        "mlp": nn.ModuleDict({"gate": linear(), "mine": linear()}),
    }
    parts |= {name: linear() for name in ("a", "b", "hooked")} | {"again": moe.experts[0], "out": linear(50)}
    model = nn.ModuleDict(parts)
    model.b.weight = model.a.weight
    model.hooked.register_forward_hook(lambda *_: None)
    report = counter.convert(model, skip="mine")
    assert list(report.converted) == ["moe.experts.0.weight", "moe.experts.1.weight", "mlp.gate.weight"]
    assert [(name, reason.split()[:2]) for name, reason in report.kept.items()] == [
        ("words", ["an", "embedding"]),
        ("moe.gate", ["a", "router"]),
        ("mlp.mine", ["named", "in"]),
        ("a", ["tied", "to"]),
        ("b", ["tied", "to"]),
        ("hooked", ["hooked,", "and"]),
        ("out", ["a", "head"]),
    ]
    assert model.again is moe.experts[0] and not moe.experts[1].matrix.handle.requires_grad
    assert moe.experts[0].matrix.stream != moe.experts[1].matrix.stream


def test_a_failed_conversion_changes_nothing():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    with pytest.raises(ValueError, match="matches no module"):
        counter.convert(model, skip=["typo"])
    with pytest.raises(ValueError, match="cannot be replaced in place"):
        counter.convert(model[0])
    model[1].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"1\.weight holds weights that are not finite"):
        counter.convert(model)
    assert type(model[0]) is nn.Linear


def test_the_way_back_and_forth_computes_the_same():
    expected = loss_of(model := Net())
    torch.testing.assert_close(loss_of(counter.to_dense(model)), expected)
    assert not list(model.buffers())
    report = counter.convert(model)
    assert list(report.converted) == ["first.weight", "experts.up", "experts.down"]
    assert report.kept == {"router": "a router"}
    torch.testing.assert_close(loss_of(model), expected)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mixtral", {}),
        ("qwen2_moe", {"hidden_act": "gelu"}),
        ("hunyuan_v1_moe", {}),  # its router is a linear layer within a gate
        ("gpt_oss", {}),  # transposed, interleaved, with biases and a gate of its own
        ("nemotron_h", {"layers_block_type": ["attention", "moe"]}),  # no gate
    ],
)
def test_transformers_experts(family, options):
    model = tiny(family, **options).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            nn.init.normal_(parameter)
    classes, names = [type(module) for module in model.modules()], list(model.state_dict())
    report = counter.convert(model)
    assert any(len(entry.shape) == 3 for entry in report.converted.values())
    assert all(0.3 < entry.error < 0.6 for entry in report.converted.values())
    assert set(report.kept.values()) == {"an embedding", "a head", "a router"}

    dense = counter.to_dense(copy.deepcopy(model))
    assert [type(module) for module in dense.modules()] == classes and list(dense.state_dict()) == names
    outcomes = []
    for version in (model, dense):
        output = version(IDS, labels=IDS)
        outcomes.append(
            [output.logits, *torch.autograd.grad(output.loss, version.get_input_embeddings().weight)]
        )
    torch.testing.assert_close(*outcomes, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_trainer_resumes_bit_for_bit(tmp_path, family):
    def trained(resume=None):
        counter.convert(model := tiny(family))
        start = snapshot(model)
        arguments = TrainingArguments(
            tmp_path,
            max_steps=4,
            save_steps=2,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            gradient_checkpointing=True,
            use_cpu=True,
            disable_tqdm=True,
        )
        data = [{"input_ids": ids, "labels": ids} for ids in IDS]
        optimizers = counter.CounterOptimizer(model, lr=0.05), None
        Trainer(model, arguments, train_dataset=data, optimizers=optimizers).train(resume)
        assert not any(torch.equal(x, start[name]) for name, x in snapshot(model).items() if "codes" in name)
        return snapshot(model)

    assert_same_bits(trained(), trained(str(tmp_path / "checkpoint-2")))
    header = read_header(tmp_path / "checkpoint-2" / "model.safetensors")
    assert checkpoint.holds_counters(header) and checkpoint.describe(header)["counter tensors"] == 12


@pytest.mark.parametrize("skip", [["experts"], ["self_attn"]])
def test_from_pretrained_refuses_counter_weights(tmp_path, skip):
    counter.convert(model := tiny("mixtral"), skip=skip)
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        type(model).from_pretrained(tmp_path)


def test_a_model_made_dense_again_is_saved_under_its_published_names(tmp_path):
    counter.convert(model := tiny("mixtral").eval())
    expected = model(IDS).logits
    counter.to_dense(model).save_pretrained(tmp_path)
    assert any("block_sparse_moe" in name for name in read_header(tmp_path / "model.safetensors").entries)
    torch.testing.assert_close(
        type(model).from_pretrained(tmp_path)(IDS).logits, expected, rtol=1e-3, atol=1e-4
    )


def test_a_converted_model_is_saved_and_loaded(tmp_path):
    first, second = tiny("mixtral"), tiny("mixtral", initializer_range=0.1)
    counter.convert(first), counter.convert(second)
    counter.save(tmp_path / "run", first)
    counter.load(tmp_path / "run", second := copy.deepcopy(second))
    assert_same_bits(snapshot(first), snapshot(second))


def test_a_patched_model_trains():
    counter.convert(model := tiny("mixtral"))
    expected, optimizer = model(IDS, labels=IDS).loss, counter.CounterOptimizer(model)
    assert logitless.patch(model)
    (loss := model(IDS, labels=IDS).loss).backward()
    optimizer.step()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5) and model(IDS, labels=IDS).loss < loss
