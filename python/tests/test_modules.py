"""`tg.compile`, `tg.from_torch` and `.pt2` files against eager PyTorch."""

import copy
import inspect
import json
import re
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tg
import torch
import transformers
from test_package import command
from torch import nn


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 4)
        self.head = nn.Linear(4, 10, bias=False)
        self.head.weight = self.table.weight
        self.register_buffer("calls", torch.tensor(5))
        self.register_buffer("scale", torch.arange(8.0)[::2], persistent=False)

    def forward(self, ids):
        self.calls += 1
        return {"logits": self.head(self.table(ids) * self.scale + torch.tensor([1.0, 2, 3, 4])) * self.calls}


def through_views(x):
    y = x * 2
    row, turned, copied = y[1], y.T, y.T.reshape(-1)
    y[:, ::2] += 1
    turned[2].zero_()
    y.diagonal().mul_(3)
    y.chunk(2, 1)[1].neg_()
    y.view(-1)[5] = 7
    copied += 1
    y.float().contiguous().add_(1)
    y.double().add_(1)
    y[y > 4] = 0.5
    return y, row, turned, copied


def writes_its_input(x):
    x[0].relu_()
    return x.sum()


def under_autocast(x):
    with torch.autocast("cpu"):
        y = x.round() @ x.round().T
    return y, y + x[:, :3]


@pytest.mark.parametrize("function", [through_views, writes_its_input, under_autocast])
def test_memory_and_types_behave_as_in_pytorch(function):
    x = torch.linspace(-2, 3, 12).reshape(3, 4)
    own, theirs = x.clone(), x.clone()
    torch.testing.assert_close((tg.compile(Function(function), (x,))(own), own), (function(theirs), theirs))


def test_buffers_are_written_back_and_changes_to_the_module_are_followed():
    module = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    eager = copy.deepcopy(module)
    fast = tg.compile(module, (torch.randn(6, 4),))
    state = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).state_dict()
    changes = [
        lambda each: None,
        lambda each: each.load_state_dict(state),
        lambda each: each.eval(),
        lambda each: setattr(each[0], "bias", nn.Parameter(torch.ones(3))),
        lambda each: setattr(each[0].weight, "data", torch.ones(3, 4)),
        lambda each: setattr(each, "1", nn.Tanh()),
        lambda each: each.train(),
    ]
    for rows, change in zip([6, 6, 6, 6, 6, 6, 5], changes, strict=True):
        change(module)
        change(eager)
        x = torch.randn(rows, 4)
        torch.testing.assert_close((fast(x), module.state_dict()), (eager(x), eager.state_dict()), atol=1e-4, rtol=0)


def test_weights_may_be_untied_later():
    module, ids = Counting(), torch.tensor([1, 2])
    fast = tg.compile(module, (ids,))
    module.head.weight = nn.Parameter(torch.randn(10, 4))
    torch.testing.assert_close(copy.deepcopy(module)(ids), fast(ids))


def test_dropout_follows_the_seed_of_pytorch():
    x = torch.ones(4000)
    fast = tg.compile(nn.Dropout(0.25), (x,))
    torch.manual_seed(1)
    first, second = fast(x), fast(x)
    torch.manual_seed(1)
    assert torch.equal(fast(x), first) and not torch.equal(first, second)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.03)


class Unsupported(nn.Module):
    def forward(self, x):
        a = torch.linalg.matrix_exp(x)
        b = torch.special.i0(x)
        return a, b, x[x > 0].sum()


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def test_all_that_is_not_supported_is_listed_with_its_line():
    with pytest.raises(tg.Error) as refusal:
        tg.compile(Unsupported(), (torch.randn(3, 3),))
    first = inspect.getsourcelines(Unsupported.forward)[1]
    for offset, what in enumerate(["matrix_exp", "i0", "a shape that depends on data"], 1):
        assert re.search(rf"{what}.*test_modules.py:{first + offset}\b", str(refusal.value))
    with pytest.raises(tg.Error, match=r"test_modules.py:\d+: a branch or a shape depends on data"):
        tg.compile(Branching(), (torch.randn(3),))


def test_a_wrong_dtype_device_or_index_is_refused_by_name():
    ids = torch.tensor([1, 2])
    fast = tg.compile(nn.Embedding(4, 2), (ids,))
    for wrong, cause in [
        (ids.int(), '"input" has the dtype'),
        (ids.to("meta"), '"input" is on the device'),
        (-ids, "-1"),
    ]:
        with pytest.raises(tg.Error, match=cause):
            fast(wrong)


def test_an_archive_runs_without_python_with_its_ties_and_state(tmp_path):
    module, ids = Counting(), torch.tensor([[1, 7, 3]])
    archive = tmp_path / "model.pt2"
    torch.export.save(torch.export.export(module, (ids,)), archive)
    expected = module(ids)["logits"].detach()
    report = json.loads(command("plan", archive, "--json").stdout)
    roles = {tensor["name"]: tensor["role"] for tensor in report["tensors"]}
    assert (roles["table.weight"], roles["calls"], roles["logits"]) == ("param", "state", "output")
    assert "head.weight" not in roles

    np.save(tmp_path / "ids.npy", ids.numpy())
    command("compile", archive, "-o", tmp_path / "model.tgp")
    command("run", tmp_path / "model.tgp", "--inputs", tmp_path / "ids.npy", "-o", tmp_path / "y.npy")
    torch.testing.assert_close(torch.from_numpy(np.load(tmp_path / "y.npy")), expected)

    with (
        zipfile.ZipFile(archive) as source,
        zipfile.ZipFile(tmp_path / "packed.pt2", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in source.namelist():
            packed.writestr(name, source.read(name))
    torch.testing.assert_close(tg.open(tmp_path / "packed.pt2").plan().load().call("main", ids=ids)["logits"], expected)

    archive.write_bytes(archive.read_bytes()[:2000])
    assert "damaged" in command("plan", archive).stderr


def test_an_archive_in_core_aten_with_a_dynamic_batch_has_the_sizes_of_its_example(tmp_path):
    module = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.MaxPool2d(2), nn.Flatten(), nn.LayerNorm(12))
    x = torch.randn(4, 2, 6, 6)
    program = torch.export.export(module, (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]).run_decompositions()
    torch.export.save(program, tmp_path / "model.pt2")
    session = tg.open(tmp_path / "model.pt2").plan().load()
    torch.testing.assert_close(session.call("main", input=x)["output"], module(x), atol=1e-4, rtol=0)
    np.testing.assert_allclose(session.stored("1.running_var"), module[1].running_var, atol=1e-6)


def test_a_module_on_the_meta_device_is_planned_in_its_own_words():
    config = transformers.LlamaConfig(hidden_size=256, intermediate_size=512, num_hidden_layers=1, use_cache=False)
    with torch.device("meta"):
        module, ids = transformers.LlamaForCausalLM(config), torch.zeros(2, 64, dtype=torch.long)
    pins = ["*.down_proj.weight=[_,model]", "logits=[_,_,_]"]
    report = tg.from_torch(module, (ids,), mesh="model=2", pin=pins).plan("dgx-h100:2").report()
    layouts = {tensor["name"]: tensor["layout"] for tensor in report["tensors"]}
    assert layouts["model.layers.0.mlp.down_proj.weight"] == "[_, model]"
    assert any(each["file"].endswith("modeling_llama.py") for each in report["entries"][0]["collectives"])
    with pytest.raises(tg.Error, match="meta device"):
        tg.compile(nn.Linear(2, 2, device="meta"), (torch.zeros(2, device="meta"),))


def test_a_causal_mask_that_a_model_computes_costs_what_causal_attention_does():
    sizes = {
        "hidden_size": 256,
        "intermediate_size": 512,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
        "vocab_size": 64,
    }
    times = []
    for use_cache in (True, False):
        with torch.device("meta"):
            module = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, use_cache=use_cache)).bfloat16()
            ids = torch.zeros(2, 16384, dtype=torch.long)
        times.append(tg.from_torch(module, (ids,)).plan("dgx-h100:1").report()["entries"][0]["time_s"])
    with torch.device("meta"):
        heads = torch.zeros(2, 2, 16384, 128, dtype=torch.bfloat16)
    whole = Function(lambda x: nn.functional.scaled_dot_product_attention(x, x, x))
    assert max(times) < tg.from_torch(whole, (heads,)).plan("dgx-h100:1").report()["entries"][0]["time_s"]


def test_the_cache_is_keyed_survives_damage_and_is_bounded(own_cache, monkeypatch):
    module, x = nn.Linear(4, 4), torch.randn(2, 4)

    def files():
        return {path: path.stat().st_ino for path in own_cache.glob("*.tgp")}

    tg.compile(module, (x,))
    first = files()
    other_weights = nn.Linear(4, 4)
    torch.testing.assert_close(tg.compile(other_weights, (x,))(x), other_weights(x))
    assert files() == first and len(first) == 1

    [path] = first
    path.write_bytes(path.read_bytes()[:-9])
    torch.testing.assert_close(tg.compile(module, (x,))(x), module(x))
    tg.compile(module, (x[:1],))
    tg.compile(module, (x,), topology="cpu:2")
    assert len(files()) == 3

    monkeypatch.setenv("TG_CACHE_MIB", "1")
    old, foreign = own_cache / f"{'0' * 64}.tgp", own_cache / "mine.tgp"
    for each in (old, foreign):
        each.write_bytes(bytes(1 << 20))
    tg.compile(module, (x,), topology="cpu:3")
    assert not old.exists() and foreign.exists()


def test_threads_share_a_cache_and_a_compiled_module(monkeypatch):
    module, inputs = nn.Linear(4, 4), torch.randn(8, 2, 4)
    native = tg.from_torch(module, (inputs[0],))._native
    fast = tg.compile(module, (inputs[0],))
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: tg._cache.compiled_plan(native, ["--topology=cpu:2"]), range(8)))) == 1
        torch.testing.assert_close(torch.stack(list(pool.map(fast, inputs))), module(inputs))
