"""What a patched model keeps between `generate` calls follows the model, and is let go in time."""

import copy
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
from integrations.generating import assert_same_text, assert_served, decoding, generate, pair, prompts
from integrations.tiny_models import batch, tiny
from machine import DEVICE
from torch.distributed.fsdp import fully_shard

import logitless
from logitless.decode import graphs
from logitless.integrations.decoding import plan


def kept_engine(model):
    return model._logitless.kept._engine


def in_place(model):
    for weight in model.parameters():
        weight.data.copy_(weight.data.flip(0))  # no version counter sees this


def new_storage(model):
    for weight in model.parameters():
        weight.data = weight.data.flip(0)


CHANGES = {
    "in place": in_place,
    "new storage": new_storage,
    "new parameters": lambda model: model.load_state_dict(
        {name: value.flip(0) for name, value in model.state_dict().items()}, assign=True
    ),
    "a module": lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
    "an attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 3.0),
    "the config": lambda model: setattr(model.config, "sliding_window", 2),
    "the vocabulary": lambda model: model.resize_token_embeddings(100),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_model_changed_between_calls_is_used_as_it_is_now(change):
    stock, patched, report = pair("mistral")
    before = assert_same_text(stock, patched)
    for model in (stock, patched):
        CHANGES[change](model)
    assert not torch.equal(assert_same_text(stock, patched), before)
    assert_served(report, 2)


def test_new_prompt_lengths_and_stop_ids_reuse_the_cache_and_the_graph():
    stock, patched, _ = pair()
    generate(patched)
    engine = kept_engine(patched)
    held = engine.body, dict(engine._graphs)
    for length in (3, 17, 40, 33, 41):
        assert_same_text(stock, patched, prompts([length, 2, 9]), eos_token_id=length)
    assert kept_engine(patched) is engine and (engine.body, engine._graphs) == held


def test_other_batch_sizes_reuse_the_engine():
    stock, patched, report = pair()
    generate(patched)
    engine = kept_engine(patched)
    for lengths, tokens in (([4], 1), ([7, 2, 3, 9], 2), ([150, 3], 9), ([4], 9)):
        assert_same_text(stock, patched, prompts(lengths), max_new_tokens=tokens, repetition_penalty=1.3)
    assert kept_engine(patched) is engine
    assert_served(report, 5)


def test_the_layers_run_as_often_as_stocks_for_a_short_text():
    _, patched, _ = pair(eos_token_id=None)
    generate(patched, prompts([3]))
    layer = type(patched.model.layers[0])
    for lengths, tokens in (([3, 3], 1), ([3], 4)):
        with mock.patch.object(layer, "forward", autospec=True, side_effect=layer.forward) as forward:
            generate(patched, prompts(lengths), max_new_tokens=tokens)
        assert forward.call_count == tokens * len(patched.model.layers)  # recording would add a pass


RELEASES = {
    "train": lambda model: model.train(),
    "a wrapper's train": lambda model: torch.nn.Sequential(model).train(),
    "a forward pass with gradients": lambda model: model(**{k: v.to(DEVICE) for k, v in batch().items()}),
    "a move": lambda model: model.to("cpu"),
    "unpatch": logitless.unpatch,
}


@pytest.mark.parametrize("event", RELEASES)
def test_the_cache_and_the_head_are_released_without_the_collector(event):
    _, patched, _ = pair()
    generate(patched)
    generate(patched)
    engine = kept_engine(patched)
    held = [weakref.ref(part) for part in (engine, engine.head, engine.body.keys[0])]
    del engine
    gc.disable()
    try:
        RELEASES[event](patched)
        assert [part() for part in held] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.gpu
def test_device_memory_returns_when_training_resumes():
    _, patched, _ = pair(dtype=torch.bfloat16)
    levels = []
    gc.collect()  # or earlier tests' models go while this one counts
    for _ in range(3):
        for _ in range(2):
            generate(patched.eval())
        held = torch.cuda.memory_allocated()
        patched.train()
        levels.append(torch.cuda.memory_allocated())
    assert held > levels[0] == levels[2]


@pytest.mark.gpu
def test_a_graph_is_recorded_when_training_has_left_all_memory_in_the_allocators_cache():
    stock, patched, report = pair()
    expected = generate(stock)
    generate(copy.deepcopy(patched))
    gc.collect()
    torch.cuda.empty_cache()
    left_over = [torch.empty(2**19, dtype=torch.uint8, device=DEVICE) for _ in range(256)]
    left_over.append(torch.empty(2**27, dtype=torch.uint8, device=DEVICE))
    del left_over
    total = torch.cuda.mem_get_info(DEVICE)[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved(DEVICE) + 2**20) / total)
    try:
        assert torch.equal(generate(patched), expected)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_served(report)


@pytest.mark.gpu
def test_graphs_keep_their_own_cublas_workspaces_whatever_pytorch_frees():
    x, weight = (torch.randn(rows, 16384, dtype=torch.bfloat16, device=DEVICE) for rows in (8, 256))
    products = [
        partial(torch.mm, x, weight.T),
        partial(torch.nn.functional.linear, x, weight, weight[0, :256]),
    ]
    for product in products:  # sums this long are split, through a workspace
        expected = product()
        graphs.capture(product, None)  # dropped, so that its stream serves again
        first, second = (graphs.capture(product, None) for _ in range(2))
        assert first.lane.stream != second.lane.stream
        torch._C._cuda_clearCublasWorkspaces()  # as torch.compile does when it records
        torch.cuda.empty_cache()
        bystanders = [torch.zeros(2**25, dtype=torch.uint8, device=DEVICE) for _ in range(4)]
        assert torch.equal(first(), expected) and torch.equal(second(), expected)
        assert not any(map(torch.any, bystanders))


def test_training_mode_is_served_and_keeps_nothing_unless_dropout_is_on():
    stock, patched, report = pair()
    assert_same_text(stock.train(), patched.train())
    assert_served(report)
    assert kept_engine(patched) is None

    stock, patched, report = pair("gpt2")
    assert_same_text(stock.train(), patched.train())  # the trial drew nothing from the user's generator
    assert "dropout" in report.left_stock["generate"]
    assert_same_text(stock.eval(), patched.eval())
    assert report.generations.total() == 1 and "generate" in report.taken_over


def test_running_out_of_memory_at_the_start_runs_stock(monkeypatch):
    stock, patched, report = pair()

    def fail(*args, **kwargs):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(plan.Fusion, "accelerated", fail)
    assert_same_text(stock, patched)
    assert ["memory" in why for why in report.stock_generations.elements()] == [True]


def test_decoding_goes_on_without_a_packed_head_that_does_not_fit(monkeypatch):
    _, patched, report = pair(dtype=torch.bfloat16)
    expected = generate(copy.deepcopy(patched))
    monkeypatch.setattr(plan.PackedHead, "extra_bytes", lambda *_, **__: 100)
    monkeypatch.setattr(plan, "free_bytes", lambda device: 199)
    assert torch.equal(generate(patched), expected)
    assert kept_engine(patched).head.bits == 16 and "memory" in report.left_stock["packed head"]
    assert_served(report)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_decodes_with_its_own_weights(duplicate):
    stock, patched, report = pair()
    generate(patched)
    other = duplicate(patched)
    assert kept_engine(other) is None
    in_place(stock), in_place(other)
    assert_same_text(stock, other)
    assert_served(report)
    assert_served(logitless.patch(other), 2)


def test_unpatch_leaves_no_trace_and_an_old_reference_runs_stock():
    stock, patched, report = pair()
    routed = patched.generate
    generate(patched)
    logitless.unpatch(patched)
    assert [vars(m).keys() for m in patched.modules()] == [vars(m).keys() for m in stock.modules()]
    assert patched.config.to_dict() == stock.config.to_dict()
    assert torch.equal(routed(**prompts(), max_new_tokens=4), generate(stock, max_new_tokens=4))
    assert_served(report)


def test_overlapping_calls_each_get_their_own_text():
    stock, patched, report = pair(eos_token_id=None)
    meeting = threading.Barrier(2, timeout=60)

    class InStep:
        def put(self, tokens):
            meeting.wait()

        def end(self):
            pass

    inputs = [prompts(seed=seed) for seed in (1, 2)]
    with ThreadPoolExecutor(2) as threads:
        texts = list(threads.map(lambda each: generate(patched, each, streamer=InStep()).tolist(), inputs))
    assert texts == [generate(stock, each).tolist() for each in inputs]
    assert_served(report, 2)


def test_a_streamer_that_cancels_a_call_costs_the_next_one_nothing():
    stock, patched, _ = pair()

    class Cancelling:
        def put(self, tokens):
            if tokens.ndim == 1:
                raise InterruptedError

    with pytest.raises(InterruptedError):
        generate(patched, streamer=Cancelling())
    engine = kept_engine(patched)
    patched.generation_config = copy.deepcopy(patched.generation_config)
    assert_same_text(stock, patched)
    assert kept_engine(patched) is engine


@pytest.mark.cpu_bound
def test_a_sharded_model_runs_stock(mesh):
    stock, patched = tiny().eval(), tiny().eval()
    report = logitless.patch(patched)
    fully_shard(patched, mesh=mesh)
    assert_same_text(stock, patched, {name: value.cpu() for name, value in prompts().items()})
    assert ["sharded" in why for why in report.stock_generations.elements()] == [True]


def test_an_offloaded_model_runs_stock():
    accelerate = pytest.importorskip("accelerate")
    stock, patched, report = pair()
    accelerate.cpu_offload(patched, DEVICE)
    assert_same_text(stock, patched)
    assert report.stock_generations.total() == 1
    with pytest.raises(ValueError, match="cannot be decoded"):
        logitless.Decoder(patched)


def test_counter_layers_run_stock():
    model = decoding()
    logitless.counter.convert(model)
    expected, report = generate(model), logitless.patch(model)
    assert torch.equal(generate(model), expected)
    assert report.stock_generations == {"the model has counter layers": 1}


def hooked(model):
    model.model.layers[0].register_forward_hook(lambda module, inputs, output: output * 3)


def wrapped(model):
    inner = model.forward

    def forward(input_ids=None, attention_mask=None, position_ids=None, **kwargs):
        outputs = inner(input_ids, attention_mask, position_ids, **kwargs)
        outputs.logits = -outputs.logits
        return outputs

    model.forward = forward


@pytest.mark.parametrize(("alter", "reason"), [(hooked, "has hooks"), (wrapped, "forward has been replaced")])
def test_code_that_a_graph_would_skip_runs_stock(alter, reason):
    stock, patched, report = pair()
    generate(patched)
    alter(stock), alter(patched)
    assert_same_text(stock, patched)
    assert [reason in why for why in report.stock_generations.elements()] == [True]


def test_inference_mode_and_transformers_own_hooks_are_served():
    stock, patched, report = pair()
    with torch.inference_mode():
        assert_same_text(stock, patched)
    stock(**prompts(), output_hidden_states=True), patched.model(**prompts(), output_hidden_states=True)
    assert_same_text(stock, patched)
    assert_served(report, 2)


@pytest.mark.parametrize("source", ["caller", "accelerate"])
def test_float32_weights_are_cast_as_stock_casts_them(source, request):
    stock, patched, report = pair(eos_token_id=None, num_key_value_heads=1)
    generate(patched)
    if source == "accelerate":
        accelerate = pytest.importorskip("accelerate")
        accelerate.state.AcceleratorState._reset_state(True)  # an earlier test's Trainer leaves one
        request.addfinalizer(lambda: accelerate.state.AcceleratorState._reset_state(True))
        accelerator = accelerate.Accelerator(mixed_precision="bf16")
        stock, patched = accelerator.prepare(stock, patched)
    options = {"return_dict_in_generate": True, "output_logits": True}
    for _ in range(2):  # the second time, with other weights under the same graph
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=source == "caller"):
            actual = generate(patched, prompts([7, 7]), **options)
        values = actual[-1].layers[0].values
        assert torch.equal(values, values.bfloat16().to(values.dtype))  # they came from a 16-bit product
        expected = stock(actual.sequences).logits[:, 6:-1]
        assert (torch.stack(actual.logits, 1) - expected).norm() < 0.1 * expected.norm()
        in_place(stock), in_place(patched)
    assert_served(report, 3)


def test_generate_is_routed_when_the_loss_is_not():
    stock, patched = decoding(), decoding()
    patched.loss_function = lambda logits, **kwargs: logits.sum()
    report = logitless.patch(patched)
    assert not report
    assert_same_text(stock, patched)
    assert_served(report)
    outputs = patched(**{name: value.to(DEVICE) for name, value in batch().items()})
    assert outputs.loss == outputs.logits.sum() and report.calls == 0
    patched.loss_function = stock.loss_function
    assert logitless.patch(patched) is report and report


def test_lora_is_followed_as_it_is_disabled_and_merged():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj", "up_proj"], init_lora_weights=False
    )
    stock = peft.get_peft_model(decoding(), config).eval()
    patched = copy.deepcopy(stock)
    report = logitless.patch(patched)
    adapted = assert_same_text(stock, patched)
    with stock.disable_adapter(), patched.disable_adapter():
        assert not torch.equal(assert_same_text(stock, patched), adapted)
    assert_same_text(stock, patched)
    patched.merge_adapter()
    assert_same_text(stock, patched)
    assert_served(report, 4)


@pytest.mark.parametrize("reason", ["LoRA adapter", "prompt learning"])
def test_other_adapters_run_stock(reason):
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    if reason == "LoRA adapter":
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["lm_head"], init_lora_weights=False)
    stock = peft.get_peft_model(decoding(), config).eval()
    patched = copy.deepcopy(stock)
    report = logitless.patch(patched)
    assert_same_text(stock, patched)
    assert [reason in why for why in report.stock_generations.elements()] == [True]
