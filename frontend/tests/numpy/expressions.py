"""Every operator and builtin, beside NumPy or a plain loop."""

import itertools
import math

import cases
import numpy as np
from cases import f32, floats, i32

LEAST, GREATEST = -(2**31), 2**31 - 1
TENSORS = {
    "x": floats(2, 3, 4),
    "m": floats(3, 4),
    "v": floats(4),
    "w": floats(4, 5),
    "square": floats(3, 3, 3),
    "half": floats(3, 40, dtype=np.float16),
    "double": floats(3, 4, dtype=np.float64),
    "odd": f32([-np.inf, -3e9, -2.5, -1, -0.0, 0, 0.5, 2.5, 300, 3e9, np.inf, np.nan]),
    "holes": f32([[1, np.nan, 3, np.nan], [2, 5, 5, 1], [-np.inf] * 4]),
    "n": i32([LEAST, -7, -2, -1, 0, 1, 2, 7, GREATEST]),
    "ties": i32([[1, 3, 3, 0], [2, 2, 2, 2], [-1, -5, 3, 3]]),
    "byte": np.array([0, 1, 200, 255], np.uint8),
    "tiny": np.array([-128, -1, 100, 127], np.int8),
    "long": np.array([2**40, -(2**40), 2, -2], np.int64),
    "flags": floats(3, 4) > 0,
    "empty": floats(0, 4),
    "ids": i32([[0, -1, 2], [7, -9, 2]]),
    "three": i32(3),
}
x, m, v, w, odd, n, ties, ids = (TENSORS[name] for name in ["x", "m", "v", "w", "odd", "n", "ties", "ids"])
half, flags, holes, byte = (TENSORS[name] for name in ["half", "flags", "holes", "byte"])
erf = np.vectorize(math.erf)


def check(expression, expected, **more):
    cases.check(expression, expected, TENSORS | more)


def same(*expressions, dtype=None):
    """Expressions that mean the same in Python, once labels and a few names are respelt."""
    names = vars(np) | TENSORS | {"true": True, "false": False, "broadcast": np.broadcast_to}
    for expression in expressions:
        python = expression.replace("axis: ", "axis=").replace("keepdims: ", "keepdims=").replace("!f", "~f")
        check(expression, np.asarray(eval(python, {"np": np}, names), dtype))


def softmax(z, axis):
    powers = np.exp(z.astype(np.float64) - z.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def bf16(z):
    bits = f32(z).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)


def operators():
    for operator in ["+", "-", "*", "==", "!=", "<", "<=", ">", ">="]:
        same(*(f"{a} {operator} {b}" for a, b in [("x", "v"), ("odd[:, None]", "odd"), ("n[:, None]", "n")]))
        same(*(f"{a} {operator} {b}" for a, b in [("2", "m"), ("byte", "200"), ("tiny", "-3"), ("empty", "v")]))
    same("x / v", "1 / odd", "odd[:, None] % odd", "n[:, None] % n", "-n", "-odd", "+v", "double * 0.1", "long * 3")
    same("n[:, None] & n", "n | 6", "flags & (m > 1) | !flags", "flags == true", "byte % 7", "half * 0.1")
    same("-v * 2 + m % 3 - 1 / v", "m - v - v", "m / 2 * 4", "n + 1 & 6 | 8", "n & 3 == 1", "-m @ w * 2 + 1")
    same("v * 2. + .5 - 1_0.2_5e-1", "n & 0xf_f")
    check("!n", ~n)
    for a, b in [(4, 4), (4, (4, 5)), ((3, 4), 4), ((2, 3, 4), (4, 5)), ((3, 4), (2, 4, 5)), (4, (2, 4, 5))]:
        left, right = floats(*np.atleast_1d(a)), floats(*np.atleast_1d(b))
        check("a @ b", left @ right, a=left, b=right)
    same("x[:, None] @ broadcast(w, [5, 4, 5])", "empty @ w", "transpose(empty) @ empty", "ties @ transpose(ties)")
    same("m[:, :1] @ w[:1]", "x[:1] @ broadcast(w, [0, 4, 5])")


def subscripts():
    bounds = ["", "-9", "-2", "0", "1", "3", "9"]
    for step in ["", "2", "-1", "-3", "9"]:
        slices = [f"v[{start}:{stop}:{step}]" for start, stop in itertools.product(bounds, bounds)]
        same(f"concat([{', '.join(slices)}])")
    same("x[0]", "x[-1, 1]", "x[1, 2, 3]", "x[:, 1:5]", "x[..., None]", "x[None, ..., 0]", "x[:, None, ::-1, -1]")
    same("x[...]", "empty[::-1]", "empty[:, 1]", "x[0][1:][0]", "x[..., three]", "x[:, [2, -3]]", "v[ties % 4]")
    same("x[1, [0, 2]]", "x[three - 2, :, three]", "x[None, :, ties % 3, 1:]")


def elementwise():
    for name in ["abs", "exp", "log", "sqrt", "tanh", "sin", "cos"]:
        same(f"{name}(odd)", f"{name}(x)", f"{name}(half)", f"{name}(empty)")
    for name in ["maximum", "minimum", "floor_divide"]:
        same(f"{name}(odd[1:-2, None], odd[1:-2])", f"{name}(n[:, None], n)", f"{name}(x, 0.5)")
    same("maximum(odd, 0)", "minimum(1, odd)", "abs(n)", "pow(odd[:, None], odd)", "pow(n, 3)", "pow(2, v)")
    same("where(flags, m, v)", "where(flags, -inf, v)", "where(flags[:, :1], 1, ties)", "where(true, v, m)")
    same("where(flags, 1, 0)", dtype=np.int32)
    same("where(flags, 1, 0.5)", "sqrt(2)", "1.0 / 3", "-7.5 % 2", "pow(2, 0.5)", dtype=np.float32)
    same("6 / -3", "-7 % 2", "floor_divide(-7, 2)", "pow(2, 10)", "maximum(2, 3)", "5 & 6 | 8", dtype=np.int32)
    same("1 < 2 <= 2", "3 > 2 > 2", "1 == 1.0", "[1, 2] == [1, 2]", '"a" != "b"')
    check("7 % 0 + floor_divide(7, 0)", i32(0))
    for z in [x, odd[1:-2]]:
        check("rsqrt(z)", 1 / np.sqrt(z), z=z)
        check("erf(z)", f32(erf(z)), z=z)
        check("relu(z)", np.maximum(z, 0), z=z)
        check("sigmoid(z)", 1 / (1 + np.exp(-z)), z=z)
        check("silu(z)", z / (1 + np.exp(-z)), z=z)
        check("gelu(z)", f32(z * (1 + erf(z / math.sqrt(2))) / 2), z=z)
        check("gelu(z, tanh: true)", z * (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))) / 2, z=z)


def casts():
    for name, dtype in [("i32", np.int32), ("i8", np.int8), ("u8", np.uint8)]:
        limits = np.iinfo(dtype)
        for source in ["odd", "n", "long", "flags"]:
            wide = np.nan_to_num(TENSORS[source].astype(np.float64))
            check(f"cast({source}, {name})", wide.clip(limits.min, limits.max).astype(dtype))
    check("cast(odd, bool)", odd != 0)
    check("cast(odd, f16)", odd.astype(np.float16))
    check("cast(cast(x, bf16), f32)", bf16(x))
    check("cast(cast(cast(x, bf16) * 0.1, bf16), f32)", bf16(bf16(x) * f32(0.1)))
    check("cast(3000000000, i64)", np.int64(3000000000))
    check("cast(2.9, i32)", i32(2))


def reductions():
    for name in ["sum", "mean", "max", "min"]:
        same(f"{name}(x)", f"{name}(x, axis: -2)", f"{name}(x, axis: (2, 0), keepdims: true)", f"{name}(v[0])")
        same(f"{name}(x, keepdims: true)", f"{name}(holes, axis: 1)", f"{name}(empty, axis: 1)", f"{name}(double)")
        check(f"{name}(x, axis: [])", x)
        check(f"{name}(half, axis: 1)", getattr(np, name)(f32(half), 1).astype(np.float16))
    same("sum(empty, axis: 0)", "mean(empty, axis: 0)", "max(flags, axis: 0)", "min(byte)", "sum(long)")
    same("sum(flags)", "sum(byte)", "sum(ties, axis: 0)", "cumsum(flags, axis: 1)", "cumsum(tiny)", dtype=np.int32)
    same("sum([1, 2, 3])", "max([1, 5, 3])", "min([4, 2])", dtype=np.int32)
    same("mean(flags)", "mean(ties, axis: 1)", dtype=np.float32)
    same("cumsum(x)", "cumsum(x, axis: -2)", "cumsum(odd)", "cumsum(empty, axis: 0)")
    check("cumsum(half, axis: 1)", np.cumsum(f32(half), 1).astype(np.float16))
    for name, source in itertools.product(["argmax", "argmin"], ["x", "ties", "holes", "flags", "half", "m[:1]"]):
        options = ["", ", axis: 0", ", axis: -1", ", axis: 1, keepdims: true", ", keepdims: true"]
        same(*(f"{name}({source}{option})" for option in options), dtype=np.int32)
    same("argmax(empty, axis: 1)", "argmax(three)", dtype=np.int32)
    check("argmax(x, axis: [0, 2])", i32(x.transpose(1, 0, 2).reshape(3, 8).argmax(1)))
    for axis in [0, -1]:
        check(f"softmax(x * 100, axis: {axis})", f32(softmax(x.astype(np.float64) * 100, axis)))
        check(f"softmax(holes, axis: {axis})", f32(softmax(holes, axis)))
        check(f"log_softmax(x, axis: {axis})", f32(np.log(softmax(x, axis))))
        check(f"softmax(half, axis: {axis})", softmax(half, axis).astype(np.float16))
        check(f"softmax(empty, axis: {axis})", TENSORS["empty"])
    for source, k, axis in [("x", 2, 1), ("ties", 3, -1), ("ties", 0, 0), ("v", 4, 0)]:
        order = np.take(np.argsort(-TENSORS[source], axis, kind="stable"), range(k), axis)
        check(f"topk({source}, k: {k}, axis: {axis})[0]", np.take_along_axis(TENSORS[source], order, axis))
        check(f"topk({source}, k: {k}, axis: {axis})[1]", i32(order))
    check("topk(holes, k: 3)[1]", i32([[1, 3, 2], [1, 2, 0], [0, 1, 2]]))


def einsums():
    same('einsum("bij,jk->bik", x, w)', 'einsum("ij, jk", m, w)', 'einsum("ji", m)', 'einsum("bij->jb", x)')
    same('einsum("...j,jk", x, w)', 'einsum("...j,...j->...", x, m)', 'einsum("b...,b...->...", x, x[:, :1])')
    same('einsum("iij->ij", square)', 'einsum("iii", square)', 'einsum("iji,jk->ki", square, m)', 'einsum("i,j", v, v)')
    same('einsum("j,bij,jk,ij->kb", v, x, w, m)', 'einsum("ij,kl->", m, w)', 'einsum(",j", v[0], v)', 'einsum("aB", m)')
    same('einsum("ij,ij->j", m[:1], m)', 'einsum("ij,jk", empty, w)', 'einsum("ij,kj", ties, ties)')
    same('einsum("i...i->...i", square)', 'einsum("ij->ij", m)', 'einsum("ij,ik->jk", empty, empty)')


def shapes():
    same("reshape(x, [4, -1])", "reshape(x, -1)", "reshape(v[:1], [])", "reshape(empty, [2, 0])", "transpose(x)")
    same("reshape(empty, [-1, 2])", "transpose(x, [1, -1, 0])", "broadcast(m[:, :1], [2, 3, 5])", "concat([v])")
    same("concat([m, empty, m[:1]], axis: 0)", "concat([x, x[..., :1]], axis: -1)", "stack([m, m * 2], axis: -1)")
    same("pad(m, [[1, 1], [0, 2]])", "pad(flags, 1)", "pad(x, [1, 2])", "pad(empty, [[1, 0]])")
    same("broadcast(1.5, [2, 2])", "stack([[1, 2], [3, 4.5]])", dtype=np.float32)
    check("pad(m, [[0, 1], [2, 0]], value: -inf)", np.pad(m, [[0, 1], [2, 0]], constant_values=-np.inf))
    check("iota(5)", np.arange(5, dtype=np.int32))
    check("iota(0)", i32([]))
    check("iota(3, dtype: f16)", np.arange(3, dtype=np.float16))


def clamp(indices, size, window=1):
    return np.clip(np.where(indices < 0, indices + size, indices), 0, size - window)


def lookups():
    for axis in [0, 1, -1]:
        size = x.shape[axis]
        clip = f'axis: {axis}, mode: "clip"'
        check(f"take(x, ids, {clip})", np.take(x, clamp(ids, size), axis))
        check(f"take(x, long, {clip})", np.take(x, clamp(TENSORS["long"], size), axis))
        check(f"take(x, byte, {clip})", np.take(x, clamp(i32(byte), size), axis))
        for shape in [(2, 3, 4), (1, 3, 1), (2, 1, 4)]:
            at = i32(cases.generator.integers(-6, 6, shape))
            check(f"take_along_axis(x, at, {clip})", np.take_along_axis(x, clamp(at, size), axis), at=at)
            at = at % (2 * size) - size
            check(f"take_along_axis(x, at, axis: {axis})", np.take_along_axis(x, at, axis), at=at)
        rows = floats(*np.take(x, ids * 0, axis).shape)
        for mode, places in [("drop", ids), ("clip", clamp(ids, size))]:
            total = np.moveaxis(x.copy(), axis, 0)
            for position, index in np.ndenumerate(places):
                if -size <= index < size:
                    total[index] += rows[(slice(None),) * (axis % 3) + position]
            check(f'scatter_add(x, ids, rows, axis: {axis}, mode: "{mode}")', np.moveaxis(total, 0, axis), rows=rows)
        for start in [LEAST, -9, -2, -1, 0, 1, 9, GREATEST]:
            first = int(clamp(np.int64(start), size, 2))
            window, patched = np.take(x, [first, first + 1], axis), x.copy()
            np.moveaxis(patched, axis, 0)[first : first + 2] *= -1
            check(f"dynamic_slice(x, at, size: 2, {clip})", window, at=i32(start))
            check(f"update(x, patch, at, {clip})", patched, at=i32(start), patch=-window)
            check(f"dynamic_slice(x, {start}, size: 2, {clip})", window)
            if start in (-2, 0):
                check(f"dynamic_slice(x, at, size: 2, axis: {axis})", window, at=i32(start))
                check(f"dynamic_slice(x, {start}, size: 2, axis: {axis})", window)
                check(f"update(x, patch, {start}, axis: {axis})", patched, patch=-window)
    same("take(x, ties)", "take(x, -1, axis: 1)", "take(m, [[0], [-1]], axis: 1)", "take(empty, ties[0, :0], axis: 0)")
    same("take_along_axis(m[:1], ties % 4, axis: 1)", "take(flags, three, axis: 1)")
    check('scatter_add(ties[0], ids, 1, mode: "drop")', ties[0] + i32([1, 0, 2, 1]))
    check("dynamic_slice(m, three, size: 0, axis: 1)", m[:, :0])


def windows(z, size, stride, pad, dilation, fill):
    """[N, C, positions..., taps...]"""
    z = np.pad(z, [(0, 0), (0, 0)] + [(p, p) for p in pad], constant_values=fill)
    reach = [(s - 1) * d + 1 for s, d in zip(size, dilation)]
    views = np.lib.stride_tricks.sliding_window_view(z, reach, tuple(range(2, z.ndim)))
    return views[(..., *(slice(None, None, step) for step in [*stride, *dilation]))]


def convolutions():
    for rank, groups in itertools.product([1, 2, 3], [1, 2, 4]):
        size, stride, pad, dilation = [2, 3, 1][:rank], [2, 1, 3][:rank], [1, 2, 0][:rank], [3, 2, 1][:rank]
        z, kernel = floats(2, 4, *[7, 5, 4][:rank]), floats(8, 4 // groups, *size)
        inner = [1, *range(-rank, 0)]
        parts = zip(np.split(windows(z, size, stride, pad, dilation, 0), groups, 1), np.split(kernel, groups))
        expected = np.moveaxis(np.concatenate([np.tensordot(a, b, [inner, inner]) for a, b in parts], -1), -1, 1)
        settings = f"stride: {stride}, pad: {pad}"
        check(f"conv(z, k, {settings}, dilation: {dilation}, groups: {groups})", expected, z=z, k=kernel)
        pooled = windows(-abs(z), size, stride, [p // 2 for p in size], [1] * rank, -np.inf).max(tuple(inner[1:]))
        check(f"max_pool(-abs(z), size: {size}, stride: {stride}, pad: {[p // 2 for p in size]})", pooled, z=z)
    check("conv(v[None, None], v[None, None, :2])[0, 0]", np.correlate(v, v[:2]))
    check("conv(v[None, None], v[None, None, :2], pad: [[1, 0]])[0, 0]", np.correlate(np.pad(v, (1, 0)), v[:2]))
    check("max_pool(ties[None], size: [2])", ties.reshape(1, 3, 2, 2).max(-1))


def transposed_convolutions():
    """Each input adds its own multiple of the window to the result."""
    cases = [([3], [2], [1]), ([4, 2], [2, 2], [1, 1]), ([3, 2], [2, 3], [3, 1]), ([2, 3, 1], [4, 1, 2], [2, 2, 1])]
    for (size, stride, dilation), groups in itertools.product(cases, [1, 2]):
        spatial = [4, 3, 2][: len(size)]
        z, kernel = floats(2, 4, *spatial), floats(4, 3, *size)
        full = np.zeros((2, groups, 3, *((np.array(spatial) - 1) * stride + (np.array(size) - 1) * dilation + 2)))
        for at, tap in itertools.product(np.ndindex(*spatial), np.ndindex(*size)):
            term = np.einsum(
                "ngc,gco->ngo", z[..., *at].reshape(2, groups, -1), kernel[..., *tap].reshape(groups, -1, 3)
            )
            full[..., *(np.array(at) * stride + np.array(tap) * dilation)] += term
        expected = full.reshape(2, -1, *full.shape[3:])[..., *[slice(1, -1)] * len(size)]
        settings = f"stride: {stride}, dilation: {dilation}, groups: {groups}, pad: 1, output_padding: 1"
        check(f"conv_transpose(z, k, {settings})", f32(expected), z=z, k=kernel)


def split_mix(key, counter):
    state = (key + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return state ^ state >> 31


def fractions(stream, seed, shape, shift=0):
    for part in seed:
        stream = split_mix(stream, part)
    bits = [split_mix(stream, position) >> shift & 0xFFFFFF for position in range(math.prod(shape))]
    return np.reshape(bits, shape) / 2**24


def random_numbers():
    for text, seed in [("3", [3]), ("three", [3]), ("[three, -1]", [3, -1])]:
        for shape in [[], [5], [2, 1, 3, 1], [1, 0, 2], [1, 1]]:
            check(f"uniform({text}, {shape})", f32(fractions(1, seed, shape)))
        radius, angle = (fractions(2, seed, [3, 4], shift) for shift in [0, 32])
        check(f"normal({text}, [3, 4])", f32(np.sqrt(-2 * np.log(1 - radius)) * np.cos(2 * np.pi * angle)))
        for rate in ["0.25", "cast(0.25, f32)"]:
            check(f"dropout({text}, x, rate: {rate})", np.where(fractions(1, seed, x.shape) < 0.25, 0, x / 0.75))
    check("dropout(1, x, rate: 0)", x)
    check("dropout(1, x, rate: 1.0)", x * 0)
    # Within four standard errors of the moments.
    check("abs(mean(uniform(1, [100, 100])) - 0.5) < 0.012", True)
    check("abs(mean(normal(1, [100, 100]))) < 0.04", True)
    check("abs(mean(pow(normal(1, [100, 100]), 2)) - 1) < 0.06", True)


def layers():
    for z in [x, half]:
        wide, gain = z.astype(np.float64), z[0, 0] if z.ndim == 3 else z[0]
        centred = wide - wide.mean(-1, keepdims=True)
        expected = centred / np.sqrt(wide.var(-1, keepdims=True) + 1e-5) * gain - gain
        check("layer_norm(z, g, -g)", expected.astype(z.dtype), z=z, g=gain)
        expected = wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 0.5) * gain
        check("rms_norm(z, g, eps: 0.5)", expected.astype(z.dtype), z=z, g=gain)
    labels = i32([[0, -100, 3], [2, 2, -100]])
    losses = -np.take_along_axis(np.log(softmax(x, -1)), labels.clip(0)[..., None], -1)[..., 0]
    check("cross_entropy(x, labels)", f32(losses[labels >= 0].mean()), labels=labels)
    check("cross_entropy(x[1, :2], labels[1, :2], ignore: 2)", f32(np.nan), labels=labels)
    check("cross_entropy(x, cast(labels, u8), ignore: 0)", f32(losses[labels > 0].mean()), labels=labels)


def attention():
    masks = {"None": True, "keep": floats(2, 4, 3, 5) > 0, "keep[0, 0]": None, "keep[:, :1, :1]": None}
    masks["keep"][0, 0, 0] = False
    for groups, mask, offset in itertools.product([4, 2, 1], masks, [None, "0", "2", "-1", "three - 4"]):
        q, k, values, keep = floats(2, 4, 3, 6), floats(2, groups, 5, 6), floats(2, groups, 5, 2), masks["keep"]
        seen = True if mask == "None" else eval(mask, {"keep": keep})
        if offset:
            seen = seen & np.tri(3, 5, eval(offset, {"three": 3}), bool)
        scale, option = (0.3, ", scale: 0.3") if offset == "2" else (6**-0.5, "")
        scores = np.where(seen, q @ np.repeat(k, 4 // groups, 1).swapaxes(2, 3) * scale, -np.inf)
        expected = np.nan_to_num(softmax(scores, -1)) @ np.repeat(values, 4 // groups, 1)
        option += f", causal: true, offset: {offset}" if offset else ""
        check(f"attention(q, k, v, mask: {mask}{option})", f32(expected), q=q, k=k, v=values, keep=keep)
    check("attention(q, q[:, :, :0], q[:, :, :0])", q * 0, q=q)
    # The scores would overflow f16.
    big = np.full((1, 1, 2, 4), 200, np.float16)
    check("attention(big, big, big)", big, big=big)


def attention_settings():
    q, k, values, sinks = floats(2, 4, 3, 6), floats(2, 2, 7, 6), floats(2, 2, 7, 2), floats(4)
    starts, ids = i32([1, 4]), i32([[0, 0, 1, 1, 1, 0, 2], [5, 5, 5, 5, 5, 3, 3]])
    positions = starts[:, None] + np.arange(3)
    distance = (positions[..., None] - np.arange(7))[:, None]
    shares_segment = (np.take_along_axis(ids, positions, 1)[..., None] == ids[:, None])[:, None]
    for has_window, has_cap, has_sinks, has_segments in itertools.product([False, True], repeat=4):
        scores = q @ np.repeat(k, 2, 1).swapaxes(2, 3) * 6**-0.5
        scores = 0.8 * np.tanh(scores / 0.8) if has_cap else scores
        seen = (distance >= 0) & ((distance < 2) | (not has_window)) & (shares_segment | (not has_segments))
        sink = np.broadcast_to(sinks[:, None, None] if has_sinks else -np.inf, (2, 4, 3, 1))
        weights = softmax(np.concatenate([np.where(seen, scores, -np.inf), sink], -1), -1)[..., :-1]
        settings = has_window * ", window: 2" + has_cap * ", softcap: 0.8" + has_sinks * ", sinks: sinks"
        call = f"attention(q, k, v, causal: true, offset: starts{settings}{has_segments * ', segments: ids'})"
        check(call, f32(weights @ np.repeat(values, 2, 1)), q=q, k=k, v=values, sinks=sinks, starts=starts, ids=ids)
    patch, patched = floats(2, 2, 3, 6), k.copy()
    for row, start in enumerate(starts):
        patched[row, :, start : start + 3] = patch[row]
    check("update(k, patch, starts, axis: 2)", patched, k=k, patch=patch, starts=starts)


def sorts():
    keys = f32([[2, np.nan, -0.0, 0.0, -np.inf, 2, np.nan, np.inf], [1, 1, 1, 0, 0, 0, 5, -5]])
    for axis in [0, -1]:
        check(f"sort(keys, axis: {axis})", np.sort(keys, axis), keys=keys)
        check(f"argsort(keys, axis: {axis})", i32(np.argsort(keys, axis, "stable")), keys=keys)
        check(f"argsort(keys, axis: {axis}, descending: true)", i32(np.argsort(-keys, axis, "stable")), keys=keys)
    check("argsort(keys, descending: true)", i32([2, 0, 3, 1]), keys=i32([7, -(2**31), 2**31 - 1, 7]))
    check("sort(keys, descending: true)", np.array([True, False, False]), keys=np.array([False, True, False]))


def grouped_matmuls():
    x, w, sizes, ids = floats(7, 3), floats(4, 3, 5), i32([2, 0, 3, 1]), i32([[3, 0], [-1, 1], [2, 2]])
    runs = [x[:2] @ w[0], x[2:5] @ w[2], x[5:6] @ w[3], np.zeros((1, 5))]
    check("grouped_matmul(x, w, sizes)", f32(np.concatenate(runs)), x=x, w=w, sizes=sizes)
    check("gather_matmul(x[:3, None], w, ids)", np.einsum("tk,tskn->tsn", x[:3], w[ids]), x=x, w=w, ids=ids)
    y = floats(3, 2, 5)
    check("gather_matmul(y, w, ids, transposed: true)", np.einsum("tsn,tskn->tsk", y, w[ids]), y=y, w=w, ids=ids)


for group in [operators, subscripts, elementwise, casts, reductions, einsums, shapes, lookups, convolutions]:
    group()
for group in [random_numbers, layers, attention, attention_settings, sorts, grouped_matmuls, transposed_convolutions]:
    group()
