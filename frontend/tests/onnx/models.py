"""Writes tiny models into a folder: some with the habits of real exporters, and some that must be refused.

A model that is right comes with NAME.inputs.safetensors and NAME.expected.safetensors, from ONNX's reference evaluator.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx.inliner import inline_local_functions
from onnx.reference import ReferenceEvaluator
from safetensors.numpy import load_file, save_file

FOLDER = Path(sys.argv[1])
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def model(name, text, weights=None, inputs=None, opset=20, **saving):
    made = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>\n{text}')
    made.graph.initializer.extend(onnx.numpy_helper.from_array(value, key) for key, value in (weights or {}).items())
    if inputs is not None:
        with np.errstate(invalid="ignore"):
            expected = zip(made.graph.output, ReferenceEvaluator(inline_local_functions(made)).run(None, inputs))
        save_file(inputs, FOLDER / f"{name}.inputs.safetensors")
        expected = {port.name: np.array(value, order="C") for port, value in expected}
        save_file(expected, FOLDER / f"{name}.expected.safetensors")
    onnx.save(made, FOLDER / f"{name}.onnx", **saving)
    return made


def layer(n):
    """Attention as PyTorch exports it: sizes from Shape, batch and heads merged, and a softmax guarded against NaN."""
    return """
        [norm#] n# = LayerNormalization(h#, gain#)
        [project#] qkv# = MatMul(n#, w#)
        q#, k#, v# = Split <axis = -1, num_outputs = 3> (qkv#)
        lead# = Shape <end = 2> (n#)
        tail# = Constant <value = int64[2] {-1, 4}> ()
        sizes# = Concat <axis = 0> (lead#, tail#)
        qh# = local.Heads(q#, sizes#)
        kh# = local.Heads(k#, sizes#)
        vh# = local.Heads(v#, sizes#)
        full# = Shape(kh#)
        last# = Shape <start = -2> (kh#)
        merged# = Concat <axis = 0> (rest, last#)
        km# = Reshape(kh#, merged#)
        kt# = Transpose <perm = [0, 2, 1]> (km#)
        order# = Constant <value = int64[4] {0, 1, 3, 2}> ()
        turned# = Gather(full#, order#)
        keys# = Reshape(kt#, turned#)
        raw# = MatMul(qh#, keys#)
        zero# = Constant <value = float[1] {0}> ()
        bias# = Where(visible, zero#, hidden)
        scores# = Add(raw#, bias#)
        [softmax#] p# = Softmax(scores#)
        nan# = IsNaN(p#)
        [guard#] guarded# = Where(nan#, zero#, p#)
        mixed# = MatMul(guarded#, vh#)
        back# = Transpose <perm = [0, 2, 1, 3]> (mixed#)
        own# = Shape(n#)
        flat# = Reshape(back#, own#)
        [mix#] out# = MatMul(flat#, o#)
        h$ = Add(h#, out#)
    """.replace("#", str(n)).replace("$", str(n + 1))


def transformer(name, layers, **saving):
    weights = {"table": normal(40, 24), "rest": np.array([-1]), "hidden": np.array(-np.inf, np.float32)}
    for n in range(layers):
        # A gain of all ones must stay a param like the others.
        gain = normal(24) if n != 2 else np.ones(24, np.float32)
        weights |= {f"gain{n}": gain, f"w{n}": normal(24, 72) / 8, f"o{n}": normal(24, 24) / 8}
    text = f"""
    main (int64[batch, length] ids, bool[batch, 1, 1, length] visible) => (float[batch, length, 40] logits) {{
        h0 = Gather(table, ids)
        {"".join(map(layer, range(layers)))}
        head = Transpose(table)
        logits = MatMul(h{layers}, head)
    }}
    <domain: "local", opset_import: ["" : 20]>
    Heads (x, sizes) => (y) {{
        apart = Reshape(x, sizes)
        y = Transpose <perm = [0, 2, 1, 3]> (apart)
    }}"""
    visible = np.array([[1, 1, 1, 0, 0], [0, 0, 0, 0, 0]], bool).reshape(2, 1, 1, 5)
    model(name, text, weights, {"ids": RANDOM.integers(0, 40, (2, 5)), "visible": visible}, **saving)


transformer("transformer", 6)
transformer("deeper", 12)
transformer("external", 1, save_as_external_data=True, location="external.data", size_threshold=64)


def classifier():
    """A model that ends in its loss, whose expected outputs include the gradients of its weights."""
    x, labels = normal(4, 3), np.array([2, 0, 1, 2])
    # The first unit is so far below zero that differentiating its sigmoid op by op gives inf / inf, even in f64.
    weights = {"w1": normal(3, 5), "b1": np.float32([-800, 0.5, -1, 0, 2]), "w2": normal(5, 3)}
    text = """main (float[4, 3] x, int64[4] labels) => (float loss) {
        before = Gemm(x, w1, b1)
        hidden = Sigmoid(before)
        logits = MatMul(hidden, w2)
        loss = SoftmaxCrossEntropyLoss(logits, labels)
    }"""
    with np.errstate(over="ignore"):
        model("classifier", text, weights, {"x": x, "labels": labels})
    hidden = (1 + np.tanh((x.astype(np.float64) @ weights["w1"] + weights["b1"]) / 2)) / 2
    powers = np.exp(hidden @ weights["w2"])
    by_logits = (powers / powers.sum(1, keepdims=True) - np.eye(3)[labels]) / len(labels)
    by_before = by_logits @ weights["w2"].T * hidden * (1 - hidden)
    gradients = {"w1.grad": x.T @ by_before, "b1.grad": by_before.sum(0), "w2.grad": hidden.T @ by_logits}
    gradients = {name: np.array(value, np.float32, order="C") for name, value in gradients.items()}
    expected = FOLDER / "classifier.expected.safetensors"
    save_file(load_file(expected) | gradients, expected)


classifier()

# Activations at their seams and far from them, where the branch that is not taken overflows.
ACTIVATIONS = ["Softplus", "Mish", "Elu", "Celu <alpha = 2.0>", "Selu", "Sigmoid", "Softsign", "Gelu", "HardSwish"]
for number, activation in enumerate(ACTIVATIONS):
    text = f"main (float[7] x) => (float[7] y) {{ y = {activation} (x) }}"
    with np.errstate(over="ignore"):
        model(f"activation{number}", text, inputs={"x": np.float32([-800, -50, -1, 0, 1, 50, 800])})

model(
    "functions",
    """
    main (float[2, 3] x) => (float[2, 3] y, int64[3] steps, float[2, 3] chosen) {
        a = local.Leak <slope = 0.5> (x)
        y = local.Twice <slope = 0.25> (a)
        steps = Constant <value = int64[3] {0, 1, 2}> ()
        count = Size(x)
        six = Constant <value_int = 6> ()
        is_six = Equal(count, six)
        chosen = If(is_six) <
            then_branch = yes () => (float[2, 3] z) <float[3] row = {5, 1, 7}> { z = Mul(y, row) },
            else_branch = no () => (float[2, 3] z) { z = MatMul(y, y) }
        >
    }
    <domain: "local", opset_import: ["" : 20]>
    Leak <slope> (x) => (y) { y = LeakyRelu <alpha: float = @slope> (x) }
    <domain: "local", opset_import: ["" : 20, "local" : 1]>
    Twice <slope> (x) => (y) {
        once = local.Leak <slope: float = @slope> (x)
        y = local.Leak <slope: float = @slope> (once)
    }""",
    inputs={"x": normal(2, 3)},
)

model(
    "opset11",
    """
    main (float[2, 4, 5, 5] x) => (float[?, ?, ?, ?] up, float[?, ?] means, float[?, ?, ?, ?] soft, int8[3] low)
    <int64[3] wide = {300, -129, 7}, float[4] scales = {1, 1, 2, 2}, float[0] roi = {}> {
        big = Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"> (x, roi, scales)
        up = ConvTranspose <strides = [2, 1], pads = [1, 0, 0, 1]> (big, w)
        first, second = Split <axis = 1, split = [1, 3]> (x)
        squeezed = Squeeze <axes = [1]> (first)
        means = ReduceMean <axes = [-1], keepdims = 0> (squeezed)
        soft = Softmax <axis = 3> (second)
        low = Cast <to = 3> (wide)
    }""",
    {"w": normal(4, 2, 3, 3)},
    {"x": normal(2, 4, 5, 5)},
    opset=11,
)

model(
    "reshape",
    "main (float[6] x, int64[2] sizes) => (float[?, ?] y) { [fold] y = Reshape(x, sizes) }",
    inputs={"x": normal(6), "sizes": np.array([3, 2])},
)

for name, w in [("affine", 1), ("retrained", 3)]:
    model(
        name,
        """
        main (float[2] x, float[2] shift) => (float[2] y) {
            scaled = Mul(x, gain)
            moved = Add(scaled, w)
            y = Add(moved, shift)
        }""",
        {"gain": np.array(2, np.float32), "w": np.full(2, w, np.float32), "shift": np.array([100, 200], np.float32)},
    )

model(
    "edges",
    """
    main (float[1, 1, 5] x) => (
        float[?, ?, ?] resized, float[?, ?, ?] smoothed, float[?, ?, ?] reversed, float[?, ?, ?] power
    ) {
        scales = Constant <value = float[3] {1, 1, 1.1}> ()
        resized = Resize <mode = "linear"> (x, , scales)
        taller = Constant <value = float[3] {1, 2, 1.1}> ()
        smoothed = Resize <mode = "linear", antialias = 1> (x, , taller)
        negative = Neg(x)
        almost_whole = Constant <value = double {3.0000001}> ()
        power = Pow(negative, almost_whole)
        last = Constant <value = int64[1] {-1}> ()
        greatest = Constant <value = int64[1] {9223372036854775807}> ()
        reversed = Slice(x, last, greatest, last, last)
    }""",
)

model(
    "padded",
    """
    main (float[1, 1, 3, 2] x, int64[1] lengths, int64[1, 3] at) => (float[1, 1, 3, 2] y) {
        turned = RotaryEmbedding(x, table, table, at)
        y = Attention(turned, turned, x, , , , lengths)
    }""",
    {"table": np.ones((4, 1), np.float32)},
    opset=24,
)

model("half", "main (float16[2] x) => (float16[2] y) { y = Neg(x) }")

model(
    "lookups",
    """
    main (
        float[3] x, int64[2] gather, int64[2] elements, int64[2] nd, int64[2] scatter_elements, int64[2] scatter_nd,
        int64[2] loss
    ) => (float[2] a, float[2] b, float[2] c, float[3] d, float[3] e, float f)
    <int64[1] last = {1}, int64[2] twice = {2, 3}> {
        [at_gather] a = Gather(x, gather)
        [at_elements] b = GatherElements(x, elements)
        read = Unsqueeze(nd, last)
        [at_nd] c = GatherND(x, read)
        [at_scatter_elements] d = ScatterElements(x, scatter_elements, a)
        written = Unsqueeze(scatter_nd, last)
        [at_scatter_nd] e = ScatterND(x, written, a)
        logits = Expand(x, twice)
        [at_loss] f = SoftmaxCrossEntropyLoss(logits, loss)
    }""",
)

for name, body in {
    "operators": "[first] a = NonZero(x) [second] b = NonZero(x) [third] y = local.Mystery(a, b)",
    "attribute": "[odd] y = Relu <strength = 2> (x)",
    "shapes": "[product] y = MatMul(x, x)",
    "undefined": "[sum] y = Add(x, absent)",
    "type": "[narrow] y = Cast <to = 5> (x)",
}.items():
    model(f"wrong_{name}", f"main (float[2, 3] x) => (float[2, 3] y) {{ {body} }}")
model("wrong_sizes", "main (float[batch, ?] x) => (float[batch, ?] y) { y = Relu(x) }")
model("wrong_opset", "main (float[2] x) => (float[2] y) { y = Relu(x) }", opset=99)
model(
    "wrong_recursion",
    """main (float[2] x) => (float[2] y) { [f] y = local.F(x) }
    <domain: "local", opset_import: ["local" : 1]> F (x) => (y) { [f] y = local.F(x) }""",
)
for name, location in [("parent", "../weights.data"), ("absolute", "/weights.data")]:
    made = model(f"wrong_{name}", "main (float[2] x) => (float[2] y) { y = Add(x, w) }", {"w": normal(2)})
    weight = made.graph.initializer[0]
    weight.ClearField("raw_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    weight.external_data.add(key="location", value=location)
    (FOLDER / f"wrong_{name}.onnx").write_bytes(made.SerializeToString())
