"""The kernels of compare.py in Triton, with the sizes as constants, as tg has them."""

import triton
import triton.language as tl


@triton.jit
def corner(SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Consecutive blocks go down eight tiles."""
    number, per_group = tl.program_id(0), 8 * (SIZE // COLUMNS)
    return (number // per_group * 8 + number % 8) * ROWS, number % per_group // 8 * COLUMNS


@triton.jit
def matmul(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, SIZE: tl.constexpr, DEPTH: tl.constexpr, TRANSPOSED: tl.constexpr
) -> None:
    top, left = corner(SIZE, 128, 256)
    rows, columns, steps = top + tl.arange(0, 128)[:, None], left + tl.arange(0, 256)[None, :], tl.arange(0, DEPTH)
    lefts = a + rows * SIZE + steps[None, :]
    rights = b + (columns * SIZE + steps[:, None] if TRANSPOSED else steps[:, None] * SIZE + columns)
    sums = tl.zeros((128, 256), tl.float32)
    for _ in range(0, SIZE, DEPTH):
        sums = tl.dot(tl.load(lefts), tl.load(rights), sums)
        lefts += DEPTH
        rights += DEPTH if TRANSPOSED else DEPTH * SIZE
    tl.store(c + rows * SIZE + columns, sums)


@triton.jit
def mapped_matmul(a: tl.tensor, b: tl.tensor, c: tl.tensor, SIZE: tl.constexpr, TRANSPOSED: tl.constexpr) -> None:
    top, left = corner(SIZE, 128, 256)
    sums = tl.zeros((128, 256), tl.float32)
    for step in range(0, SIZE, 64):
        sums = tl.dot(a.load([top, step]), b.load([left, step]).T if TRANSPOSED else b.load([step, left]), sums)
    c.store([top, left], sums.to(c.dtype))


@triton.jit
def attend(
    queries: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    rows: tl.tensor,
    sums: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    WIDTH: tl.constexpr,
    TERMS: tl.constexpr,
    MASKS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    scale = 1.44269504 / WIDTH**0.5
    for start in range(first, end, TERMS):
        terms = start + tl.arange(0, TERMS)
        scores = tl.dot(queries, tl.load(k + terms[None, :] * WIDTH + tl.arange(0, WIDTH)[:, None]))
        if MASKS:
            scores = tl.where(terms[None, :] <= rows, scores, float("-inf"))
        raised = tl.maximum(top, tl.max(scores, 1, keep_dims=True) * scale)
        weights, decay = tl.exp2(scores * scale - raised), tl.exp2(top - raised)
        values = tl.load(v + terms[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])
        sums = tl.dot(weights.to(values.dtype), values, sums * decay)
        top, total = raised, total * decay + tl.sum(weights, 1, keep_dims=True)
    return sums, top, total


@triton.jit
def attention(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, y: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr, TERMS: tl.constexpr
) -> None:
    """The terms before the diagonal have a loop of their own, with no mask."""
    head, first = tl.program_id(1) * SIZE * WIDTH, tl.program_id(0) * 128
    rows = first + tl.arange(0, 128)[:, None]
    own = head + rows * WIDTH + tl.arange(0, WIDTH)[None, :]
    queries, sums = tl.load(q + own), tl.zeros((128, WIDTH), tl.float32)
    top, total = tl.full((128, 1), float("-inf"), tl.float32), tl.zeros((128, 1), tl.float32)
    sums, top, total = attend(queries, k + head, v + head, rows, sums, top, total, 0, first, WIDTH, TERMS, False)
    sums, top, total = attend(
        queries, k + head, v + head, rows, sums, top, total, first, first + 128, WIDTH, TERMS, True
    )
    tl.store(y + own, sums / total)


@triton.jit
def softmax(x: tl.tensor, y: tl.tensor, SIZE: tl.constexpr) -> None:
    own = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    row = tl.load(x + own)
    powers = tl.exp(row - tl.max(row))
    tl.store(y + own, powers / tl.sum(powers))


@triton.jit
def rms_norm(x: tl.tensor, weight: tl.tensor, y: tl.tensor, SIZE: tl.constexpr) -> None:
    own = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    row = tl.load(x + own).to(tl.float32)
    tl.store(y + own, row * tl.rsqrt(tl.sum(row * row) / SIZE + 1e-5) * tl.load(weight + tl.arange(0, SIZE)))


@triton.jit
def by_queries(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    g: tl.tensor,
    logs: tl.tensor,
    deltas: tl.tensor,
    dq: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    """Only the loop before the diagonal, which is the one that is compared."""
    head, first, across = tl.program_id(1) * SIZE, tl.program_id(0) * 128, tl.arange(0, WIDTH)[None, :]
    rows = head + first + tl.arange(0, 128)[:, None]
    queries, slopes = tl.load(q + rows * WIDTH + across), tl.load(g + rows * WIDTH + across)
    log, delta, sums = tl.load(logs + rows), tl.load(deltas + rows), tl.zeros((128, WIDTH), tl.float32)
    for start in range(0, first, TERMS):
        terms = (head + start + tl.arange(0, TERMS)[:, None]) * WIDTH + across
        keys = tl.load(k + terms)
        weights = tl.exp2(tl.dot(queries, keys.T) * (1.44269504 / WIDTH**0.5) - log)
        sums = tl.dot((weights * (tl.dot(slopes, tl.load(v + terms).T) - delta)).to(keys.dtype), keys, sums)
    tl.store(dq + rows * WIDTH + across, sums / WIDTH**0.5)


@triton.jit
def by_keys(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    g: tl.tensor,
    logs: tl.tensor,
    deltas: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    """Only the loop after the diagonal."""
    head, first, across = tl.program_id(1) * SIZE, tl.program_id(0) * 128, tl.arange(0, WIDTH)[None, :]
    own = (head + first + tl.arange(0, 128)[:, None]) * WIDTH + across
    keys, values = tl.load(k + own), tl.load(v + own)
    of_keys, of_values = tl.zeros((128, WIDTH), tl.float32), tl.zeros((128, WIDTH), tl.float32)
    for start in range(first + 128, SIZE, TERMS):
        terms = head + start + tl.arange(0, TERMS)
        queries, slopes = tl.load(q + terms[:, None] * WIDTH + across), tl.load(g + terms[:, None] * WIDTH + across)
        weights = tl.exp2(tl.dot(keys, queries.T) * (1.44269504 / WIDTH**0.5) - tl.load(logs + terms)[None, :])
        of_values = tl.dot(weights.to(slopes.dtype), slopes, of_values)
        scores = weights * (tl.dot(values, slopes.T) - tl.load(deltas + terms)[None, :])
        of_keys = tl.dot(scores.to(queries.dtype), queries, of_keys)
    tl.store(dk + own, of_keys / WIDTH**0.5)
    tl.store(dv + own, of_values)
