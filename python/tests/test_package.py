"""The package without PyTorch's part: models, plans, sessions and the command."""

import array
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tg
import torch

ROOT = Path(__file__).resolve().parents[2]
MLP = ROOT / "examples" / "mlp.tg"
LLAMA = ROOT / "examples" / "llama.tg"


def command(*words):
    program = Path(sys.executable).with_name("tg")
    return subprocess.run([program, *map(str, words)], capture_output=True, text=True, check=False)


def program(tmp_path, text):
    (tmp_path / "model.tg").write_text(text)
    return tg.open(tmp_path / "model.tg")


def test_importing_needs_no_torch_and_no_llvm():
    code = "import sys, tg; print('torch' in sys.modules, 'LLVM' in open('/proc/self/maps').read())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False False\n"


def test_a_report_is_that_of_the_command():
    plan = tg.open(MLP, constants={"B": 4096}, entry="main").plan("dgx-h100", devices=[0, 1], strategy={"dp": 2})
    printed = command("plan", MLP, "-D", "B=4096", "-t", "dgx-h100", "--devices", "0,1", "--strategy", "dp=2", "--json")
    assert plan.report() == json.loads(printed.stdout)
    assert "strategy dp=2" in repr(plan)
    assert "<iframe" in plan._repr_html_()
    assert command("plan", "absent.tg").returncode == 1


def test_a_session_keeps_state_and_takes_any_kind_of_tensor(tmp_path):
    source = "param w: f32[4]; state n: i32[]; entry main(x: f32[4], by: i32[]) { n = n + by; output y = x * w; }"
    session = program(tmp_path, source).plan("cpu:2", spread=True).load({"w": np.arange(4, dtype=np.float32)})
    values = [1.0, 2.0, 3.0, 4.0]
    strided = np.repeat(np.float32(values), 2)[::2]
    for x in [np.float32(values), strided, np.array(values, ">f4"), array.array("f", values), values]:
        y = session.call("main", x=x, by=2)["y"]
        assert isinstance(y, np.ndarray) and y.tolist() == [0, 2, 6, 12]
    assert torch.equal(session.call("main", x=torch.tensor(values), by=1)["y"], torch.tensor([0.0, 2, 6, 12]))
    assert session.stored("n") == 11


def test_bf16_passes_from_numpy_torch_and_dlpack(tmp_path):
    session = program(tmp_path, "entry main(x: bf16[3, 2]) { output y = -x; }").plan().load()
    x = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T

    class Foreign:
        __dlpack__ = staticmethod(x.__dlpack__)
        __dlpack_device__ = staticmethod(x.__dlpack_device__)

    assert torch.equal(session.call("main", x=x)["y"], -x)
    for given in [Foreign(), x.float().numpy().astype(ml_dtypes.bfloat16)]:
        y = session.call("main", x=given)["y"]
        assert y.dtype == ml_dtypes.bfloat16 and y.tolist() == (-x).tolist()


@pytest.mark.parametrize(
    "inputs, cause",
    [
        ({"ids": np.zeros(2, np.int64)}, '"ids" is i64[2], but must be i32[2]'),
        ({"ids": np.zeros(3, np.int32)}, '"ids" is i32[3], but must be i32[2]'),
        ({"ids": torch.zeros(2, dtype=torch.int32, device="meta")}, '"ids" is on the meta device'),
        ({"ids": [0.5, 1]}, '"ids" has numbers that are not i32'),
        ({"ids": "ab"}, '"ids" is a str'),
        ({"idz": [0, 1]}, "is given ['idz']"),
        ({"ids": [0, 9]}, "the index 9 is out of range"),
    ],
)
def test_a_wrong_input_is_named(tmp_path, inputs, cause):
    session = program(tmp_path, "entry main(ids: i32[2]) { output y = iota(4)[ids]; }").plan().load()
    with pytest.raises(tg.Error, match=re.escape(cause)):
        session.call("main", **inputs)
    assert session.call("main", ids=[3, 1])["y"].tolist() == [3, 1]


def test_wrong_options_and_sources_give_the_messages_of_the_command(tmp_path):
    model = tg.open(MLP)
    for options, cause in [({"sprad": True}, "--spread"), ({"strategy": "dp=3"}, "dp"), ({"topology": "dgx"}, "dgx")]:
        with pytest.raises(tg.Error, match=cause):
            model.plan(**options)
    with pytest.raises(tg.Error, match="blocks.0.up"):
        model.plan().load()
    with pytest.raises(tg.Error, match="model.tg:1"):
        program(tmp_path, "entry main() { output y = z; }")


def test_a_saved_plan_runs_and_never_replaces_its_model(tmp_path):
    plan = program(tmp_path, "entry main(x: f32[2]) { output y = x + 1; }").plan()
    plan.save(tmp_path / "plan.tgp")
    np.save(tmp_path / "x.npy", np.float32([1, 2]))
    command("run", tmp_path / "plan.tgp", "--inputs", tmp_path / "x.npy", "-o", tmp_path / "y.npy")
    assert np.load(tmp_path / "y.npy").tolist() == [2, 3]
    with pytest.raises(tg.Error, match="the model"):
        plan.save(tmp_path / "model.tg")


def test_ctrl_c_stops_a_search_which_leaves_the_gil():
    model = tg.open(LLAMA, constants={"B": 512, "LAYERS": 64}, entry="train")
    threads = len(os.listdir("/proc/self/task"))
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        model.plan("dgx-h100:512", effort=1000)
    deadline = time.monotonic() + 120
    while len(os.listdir("/proc/self/task")) > threads:
        assert time.monotonic() < deadline, "the search goes on"
        time.sleep(0.05)


def test_the_readme_opens_with_a_program_that_runs():
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert len(code.splitlines()) <= 10
    names = {}
    exec(code, names)  # noqa: S102
    torch.testing.assert_close(names["fast"](names["x"]), names["model"](names["x"]), atol=1e-4, rtol=0)
