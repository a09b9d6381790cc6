"""Writes a program, its inputs and NumPy's results, for empty tensors, NaN and infinity."""

import numpy as np
from safetensors.numpy import save_file

np.seterr(all="ignore")
x = np.random.default_rng(0).standard_normal((12, 40)).astype("f4")
x[1, 39], x[3, 0], x[4, 17], x[6, 2], x[6, 30], x[9] = np.nan, np.inf, -np.inf, np.inf, -np.inf, -np.inf
w = np.random.default_rng(1).standard_normal((40, 24)).astype("f4")
w[0, 3] = 0
none, ids = np.zeros((0, 40), "f4"), np.zeros(0, "i4")
weights = np.exp(x - x.max(1, keepdims=True))

CASES = {
    "x * 0 + (x - x)": x * 0 + (x - x),
    "x / x": x / x,
    "relu(x)": np.maximum(x, 0),
    "minimum(x, 1)": np.minimum(x, 1),
    "where(x == x, 1.0, 0.0)": np.where(np.isnan(x), 0, 1),
    "where(!(x < 0), 1.0, 0.0)": np.where(~(x < 0), 1, 0),
    "log(x) + sqrt(x)": np.log(x) + np.sqrt(x),
    "tanh(x) + exp(-x)": np.tanh(x) + np.exp(-x),
    "sum(x, axis: 1)": x.sum(1),
    "mean(x, axis: 0)": x.mean(0),
    "max(x, axis: 1)": x.max(1),
    "min(x, axis: 0)": x.min(0),
    "max(x)": x.max(),
    "argmax(x, axis: 1)": x.argmax(1),
    "argmax(x)": x.argmax(),
    "cumsum(x, axis: 1)": x.cumsum(1),
    "softmax(x, axis: 1)": weights / weights.sum(1, keepdims=True),
    "x @ w": (x[:, :, None] * w).sum(1),
    "none + 1": none + 1,
    "sum(none, axis: 0)": none.sum(0),
    "sum(none)": none.sum(),
    "mean(none, axis: 0)": none.sum(0) / np.float32(0),
    "max(none, axis: 1)": none.max(1),
    "softmax(none, axis: 1)": none,
    "cumsum(none, axis: 0)": none.cumsum(0),
    "none @ w": none @ w,
    "transpose(none, [1, 0]) @ none": none.T @ none,
    "concat([none, x, none], axis: 0)": x,
    "pad(none, [[1, 2], [0, 0]], value: 7)": np.pad(none, [[1, 2], [0, 0]], constant_values=7),
    "x[5:5]": x[5:5],
    "reshape(none, [4, 0, 3])": none.reshape(4, 0, 3),
    "take(w, ids, axis: 0)": w[ids],
    "scatter_add(x, ids, none, axis: 0)": x,
}

outputs = "".join(f"    output y{number} = cast({case}, f32);\n" for number, case in enumerate(CASES))
with open("model.tg", "w") as file:
    file.write(f"entry main(x: f32[12, 40], w: f32[40, 24], none: f32[0, 40], ids: i32[0]) {{\n{outputs}}}\n")
np.savez("inputs.npz", x=x, w=w, none=none, ids=ids)
save_file({f"y{number}": np.array(y, "f4") for number, y in enumerate(CASES.values())}, "expected.safetensors")
