//! Random programs for the differential test. Add a step here for each new builtin.

use fastrand::Rng;

#[derive(Clone)]
struct Value {
    text: String,
    shape: Vec<u64>,
    /// Whether it is free of rounding, so that comparing or ranking its elements gives one answer everywhere.
    is_exact: bool,
}

pub struct Program {
    pub source: String,
    pub devices: usize,
}

struct Writer {
    rng: Rng,
    axes: Vec<String>,
    declarations: String,
    inputs: Vec<String>,
    body: String,
    values: Vec<Value>,
    names: usize,
}

const SIZES: [u64; 16] = [1, 2, 2, 3, 3, 4, 4, 5, 6, 6, 7, 8, 9, 12, 17, 32];
const MOST_ELEMENTS: u64 = 3000;

/// A program on tensors of type `dtype`, for 1 to 8 devices unless their count is given.
pub fn generate(seed: u64, dtype: &str, devices: Option<usize>) -> Program {
    let mut rng = Rng::with_seed(seed);
    let devices = devices.unwrap_or_else(|| rng.usize(1..=8));
    let mut declarations = format!("const T = {dtype};\n");
    let mut sizes = Vec::new();
    if rng.u8(0..3) > 0 {
        let mut left = devices;
        while left > 1 || sizes.is_empty() {
            sizes.push(
                rng.choice((2..=left).filter(|size| left.is_multiple_of(*size)).collect::<Vec<_>>()).unwrap_or(1),
            );
            left /= sizes[sizes.len() - 1];
        }
        let axes: Vec<String> = sizes.iter().enumerate().map(|(axis, size)| format!("m{axis}: {size}")).collect();
        declarations += &format!("mesh {{ {} }}\n", axes.join(", "));
    }
    let axes = (0..sizes.len()).map(|axis| format!("m{axis}")).collect();
    let mut writer = Writer { rng, axes, declarations, inputs: vec![], body: String::new(), values: vec![], names: 0 };
    let entries = if writer.rng.u8(0..6) == 0 { vec!["main", "other"] } else { vec!["main"] };
    let entries: Vec<String> = entries.into_iter().map(|name| writer.entry(name)).collect();
    Program { source: writer.declarations + &entries.concat(), devices }
}

impl Writer {
    fn entry(&mut self, name: &str) -> String {
        self.values.retain(|value| value.text.starts_with(['p', 's']));
        // Where rounding decides which side of a kink a value falls on, its gradient has no one right answer.
        let mut is_smooth = true;
        for _ in 0..self.rng.usize(1..9) {
            let x = self.operand();
            if let Some(value) = self.step(&x).filter(|value| value.shape.iter().product::<u64>() <= MOST_ELEMENTS) {
                let has = |functions: &[&str]| functions.iter().any(|function| value.text.contains(function));
                is_smooth &= !has(&["maximum(", "minimum("])
                    && (x.is_exact || !has(&["abs(", "relu(", "max(", "min(", "max_pool("]));
                self.bind(value);
            }
        }
        if is_smooth && self.rng.bool() {
            self.gradients();
        }
        for number in 0..self.rng.usize(1..3) {
            let value = if number == 0 && !self.values.is_empty() {
                self.values[self.values.len() - 1].clone()
            } else {
                self.operand()
            };
            let pin = self.pin(value.shape.len(), 2);
            self.body += &format!("    output y{number} = {}{pin};\n", value.text);
        }
        for stored in self.values.clone().into_iter().filter(|value| value.text.starts_with('s')) {
            let new = self.like(&stored.shape);
            self.body += &match self.rng.bool() {
                true => format!("    {} = {};\n", stored.text, new.text),
                false => format!("    {0} = 0.5 * {0} + tanh({1});\n", stored.text, new.text),
            };
        }
        format!(
            "entry {name}({}) {{\n{}}}\n",
            std::mem::take(&mut self.inputs).join(", "),
            std::mem::take(&mut self.body)
        )
    }

    fn bind(&mut self, value: Value) {
        let (name, pin) = (self.name('v'), self.pin(value.shape.len(), 4));
        self.body += &format!("    let {name} = {}{pin};\n", value.text);
        self.values.push(Value { text: name, ..value });
    }

    /// Outputs the gradients of a loss on the latest value by a few others. The loss is sure to reach the first.
    fn gradients(&mut self) {
        let Some(latest) = self.values.last().cloned() else { return };
        let wanted = [latest.clone()].into_iter().chain(self.rng.choose_multiple(self.values.clone(), 3));
        let (weights, name) = (self.input("T", &latest.shape), self.name('g'));
        let (names, ranks): (Vec<_>, Vec<_>) = wanted.map(|value| (value.text, value.shape.len())).unzip();
        self.body += &format!("    let {name} = grad(sum({} * {weights}), [{}]);\n", latest.text, names.join(", "));
        for (number, rank) in ranks.into_iter().enumerate().skip(1) {
            let pin = self.pin(rank, 2);
            self.body += &format!("    output {name}_{number} = {name}[{number}]{pin};\n");
        }
    }

    fn name(&mut self, prefix: char) -> String {
        self.names += 1;
        format!("{prefix}{}", self.names)
    }

    fn size(&mut self) -> u64 {
        if self.rng.u8(0..80) == 0 { 0 } else { SIZES[self.rng.usize(..SIZES.len())] }
    }

    fn shape(&mut self, rank: usize) -> Vec<u64> {
        loop {
            let shape: Vec<u64> = (0..rank).map(|_| self.size()).collect();
            if shape.iter().product::<u64>() <= MOST_ELEMENTS / 4 {
                return shape;
            }
        }
    }

    /// A pin, one time in `rarity`.
    fn pin(&mut self, rank: usize, rarity: u8) -> String {
        if self.axes.is_empty() || rank == 0 || self.rng.u8(0..rarity) > 0 {
            return String::new();
        }
        let mut dims = vec![vec![]; rank];
        self.rng.shuffle(&mut self.axes);
        for axis in &self.axes {
            dims.get_mut(self.rng.usize(..=rank)).into_iter().for_each(|dim| dim.push(axis.as_str()));
        }
        let part = |axes: &Vec<&str>| match axes[..] {
            [] => if self.rng.u8(0..5) == 0 { "?" } else { "_" }.to_string(),
            [axis] => axis.to_string(),
            _ => format!("({})", axes.join(", ")),
        };
        format!(" on [{}]", dims.iter().map(part).collect::<Vec<_>>().join(", "))
    }

    fn input(&mut self, dtype: &str, shape: &[u64]) -> String {
        let (name, pin) = (self.name('x'), self.pin(shape.len(), 2));
        self.inputs.push(format!("{name}: {dtype}{shape:?}{pin}"));
        name
    }

    /// A new input, param or state.
    fn fresh(&mut self, shape: &[u64]) -> Value {
        let kind = ["state", "param", "param"].get(self.rng.usize(..9)).copied();
        let text = match kind {
            None => self.input("T", shape),
            Some(kind) => {
                let (name, pin) = (self.name(kind.as_bytes()[0].into()), self.pin(shape.len(), 2));
                self.declarations += &format!("{kind} {name}: T{shape:?}{pin};\n");
                name
            }
        };
        self.values.insert(0, Value { text, shape: shape.into(), is_exact: kind != Some("state") });
        self.values[0].clone()
    }

    /// A value of this shape: an old one if possible.
    fn like(&mut self, shape: &[u64]) -> Value {
        let old = self.rng.choice(self.values.iter().filter(|value| value.shape == shape).collect::<Vec<_>>()).cloned();
        old.filter(|_| self.rng.u8(0..3) > 0).unwrap_or_else(|| self.fresh(shape))
    }

    /// Mostly the latest value.
    fn operand(&mut self) -> Value {
        match self.rng.u8(0..8) {
            chance if chance == 0 || self.values.is_empty() => {
                let rank = self.rng.usize(1..=4);
                let shape = self.shape(rank);
                self.fresh(&shape)
            }
            1 | 2 => self.values[self.rng.usize(..self.values.len())].clone(),
            _ => self.values[self.values.len() - 1].clone(),
        }
    }

    /// The argument for indices among `size`, and the one for their mode. Those that may be out of range have one of the
    /// `lenient` modes.
    fn indices(&mut self, shape: &[u64], size: u64, lenient: &[&str]) -> (String, String) {
        let name = self.input("i32", shape);
        let reach = size + 2;
        match self.rng.u8(0..4) {
            0 => (name, String::new()),
            // The compiler cannot tell that these are in range, so the plan has to check them.
            1 => (format!("{name} - floor_divide({name}, {size}) * {size}"), String::new()),
            _ => (format!("({name} * 7 + 3) % {} - {reach}", 2 * reach), format!(", mode: {:?}", self.pick(lenient))),
        }
    }

    fn pick<'a>(&mut self, options: &[&'a str]) -> &'a str {
        options[self.rng.usize(..options.len())]
    }

    fn step(&mut self, x: &Value) -> Option<Value> {
        let kind = self.rng.u8(0..10);
        let axis = (!x.shape.is_empty()).then(|| self.rng.usize(..x.shape.len()));
        let (text, shape, keeps_exact) = match (kind, axis) {
            (0 | 1, _) | (_, None) => (self.elementwise(x), x.shape.clone(), false),
            (2 | 3, Some(axis)) => self.reduction(x, axis).map(|(text, shape)| (text, shape, false))?,
            (4 | 5, Some(axis)) => self.contraction(x, axis).map(|(text, shape)| (text, shape, false))?,
            (6..=8, Some(axis)) => self.view(x, axis)?,
            (_, Some(axis)) => self.lookup(x, axis).map(|(text, shape)| (text, shape, false))?,
        };
        Some(Value { text, shape, is_exact: keeps_exact && x.is_exact })
    }

    fn elementwise(&mut self, value: &Value) -> String {
        let (x, shape) = (&value.text, &value.shape);
        let skipped = self.rng.usize(..=shape.len()) * usize::from(self.rng.bool());
        let smaller: Vec<u64> =
            shape[skipped..].iter().map(|&size| if self.rng.u8(0..5) == 0 { 1 } else { size }).collect();
        match self.rng.u8(0..10) {
            0 | 1 => format!("{}({x})", self.pick(&["tanh", "abs", "relu", "sigmoid", "gelu", "silu", "erf", "-"])),
            2 => self
                .pick(&["sqrt(abs(X) + 1)", "log(X * X + 1)", "exp(-abs(X))", "X * 0.5", "X / 3", "sin(tanh(X))"])
                .replace('X', x),
            3 => format!("{}({x}, {})", self.pick(&["maximum", "minimum"]), self.like(&smaller).text),
            4 => format!("where({} > 0, {x}, {})", self.input("T", &smaller), self.like(shape).text),
            5 => format!("{x} + cast({}(7, {smaller:?}), T)", self.pick(&["uniform", "normal"])),
            6 if !shape.is_empty() => format!("{x} + cast(iota({}) % 5, T) * 0.25", shape[shape.len() - 1]),
            7 => format!("tanh({x}) * {}", self.like(&smaller).text),
            _ => format!("{x} {} {}", self.pick(&["+", "-"]), self.like(&smaller).text),
        }
    }

    fn reduction(&mut self, value: &Value, axis: usize) -> Option<(String, Vec<u64>)> {
        let (x, mut shape, size) = (&value.text, value.shape.clone(), value.shape[axis]);
        let is_filled = !shape.contains(&0);
        let text = match self.rng.u8(0..10) {
            0 if is_filled => format!("{}({x}, axis: {axis})", self.pick(&["softmax", "log_softmax"])),
            1 if is_filled => {
                let [weight, bias] = [(); 2].map(|()| self.like(&shape[shape.len() - 1..]).text);
                self.pick(&["layer_norm(X, W, B, eps: 0.25)", "rms_norm(X, W, eps: 0.25)"])
                    .replace('X', x)
                    .replace('W', &weight)
                    .replace('B', &bias)
            }
            2 => format!("cumsum({x}, axis: {axis}) * 0.25"),
            3 if is_filled && value.is_exact => {
                shape.remove(axis);
                format!("cast(argmax({x}, axis: {axis}), T) * 0.125")
            }
            4 if is_filled && value.is_exact => {
                shape[axis] = self.rng.u64(1..=size.min(5));
                let name = self.name('k');
                self.body += &format!("    let ({name}v, {name}i) = topk({x}, k: {}, axis: {axis});\n", shape[axis]);
                format!("{name}v + cast({name}i, T) * 0.125")
            }
            5 if is_filled && value.is_exact => {
                let arguments = format!("{x}, axis: {axis}, descending: {}", self.rng.bool());
                format!("sort({arguments}) + cast(argsort({arguments}), T) * 0.125")
            }
            _ => {
                let axes: Vec<usize> = (0..shape.len()).filter(|&dim| dim == axis || self.rng.u8(0..4) == 0).collect();
                let (function, keeps) =
                    (if is_filled { self.pick(&["sum", "sum", "mean", "max", "min"]) } else { "sum" }, self.rng.bool());
                axes.iter().rev().for_each(|&dim| if keeps { shape[dim] = 1 } else { _ = shape.remove(dim) });
                format!(
                    "{function}({x}, axis: {axes:?}, keepdims: {keeps}){}",
                    if function == "sum" { " * 0.25" } else { "" }
                )
            }
        };
        Some((text, shape))
    }

    fn contraction(&mut self, value: &Value, axis: usize) -> Option<(String, Vec<u64>)> {
        let (x, mut shape, rank, width) = (&value.text, value.shape.clone(), value.shape.len(), self.size());
        let is_filled = !shape.contains(&0);
        let text = match self.rng.u8(0..10) {
            8 | 9 if rank >= 2 && is_filled => return Some(self.grouped_contraction(value)),
            0 | 1 if rank >= 3 && is_filled => return self.window(value),
            2 if rank == 4 && is_filled => {
                return self.attention(value, width.max(1));
            }
            3 | 4 => {
                let labels: String = "abcdefgh"[..rank.min(8)].into();
                let shared: Vec<usize> = (0..rank).filter(|&dim| dim == axis || self.rng.u8(0..3) == 0).collect();
                let mut theirs: Vec<(char, u64)> = shared
                    .iter()
                    .map(|&dim| (labels.as_bytes()[dim].into(), shape[dim]))
                    .chain([('z', width)])
                    .collect();
                let mut result: Vec<(char, u64)> = labels.chars().zip(shape).chain([('z', width)]).collect();
                result.remove(axis);
                self.rng.shuffle(&mut theirs);
                self.rng.shuffle(&mut result);
                let (their_labels, their_shape): (String, Vec<u64>) = theirs.into_iter().unzip();
                let result_labels: String;
                (result_labels, shape) = result.into_iter().unzip();
                format!(
                    "einsum(\"{labels},{their_labels}->{result_labels}\", {x}, {}) * 0.25",
                    self.like(&their_shape).text
                )
            }
            kind => {
                let inner = std::mem::replace(&mut shape[rank - 1], width);
                let (w, middle) = (self.like(&[inner, width]).text, self.size());
                match kind {
                    5 => format!(
                        "{x} @ {} @ {} * 0.125",
                        self.like(&[inner, middle]).text,
                        self.like(&[middle, width]).text
                    ),
                    6 => format!("({x} @ {w} - {} @ {w}) * 0.25", self.like(&value.shape).text),
                    7 => format!("tanh({x} @ {w}) * ({x} @ {}) * 0.25", self.like(&[inner, width]).text),
                    _ => format!("{x} @ {w} * 0.25"),
                }
            }
        };
        Some((text, shape))
    }

    fn attention(&mut self, queries: &Value, keys: u64) -> Option<(String, Vec<u64>)> {
        let [batch, heads, positions, width] = queries.shape[..] else { return None };
        let key_heads = self.rng.choice((1..=heads).filter(|count| heads % count == 0).collect::<Vec<_>>())?;
        let value_width = if self.rng.u8(0..3) == 0 { self.size().max(1) } else { width };
        let [k, v] = [width, value_width].map(|width| self.like(&[batch, key_heads, keys, width]).text);
        let is_causal = self.rng.bool();
        let mut settings = format!("causal: {is_causal}, offset: {}", self.rng.u8(0..3));
        // Each query must be left a key.
        if is_causal && keys >= positions + 2 && self.rng.bool() {
            settings += &format!(", window: {}", self.rng.u64(1..=keys));
        }
        if self.rng.u8(0..3) == 0 {
            settings += ", softcap: 0.75";
        }
        if self.rng.u8(0..3) == 0 {
            settings += &format!(", sinks: {}", self.like(&[heads]).text);
        }
        let text = format!("attention(tanh({}), tanh({k}), {v}, {settings})", queries.text);
        Some((text, vec![batch, heads, positions, value_width]))
    }

    /// Each row times one of several matrices, in each of the spellings.
    fn grouped_contraction(&mut self, value: &Value) -> (String, Vec<u64>) {
        let (x, mut shape) = (&value.text, value.shape.clone());
        let (groups, width) = (self.rng.u64(1..=8), self.size().clamp(1, 9));
        let inner = shape.pop().expect("it has rows");
        let w = self.like(&[groups, inner, width]).text;
        let product = match self.rng.u8(0..4) {
            0 if shape.len() == 1 => {
                let sizes = self.input("i32", &[groups]);
                format!("grouped_matmul({x}, {w}, abs({sizes}) % {})", shape[0] / groups + 1)
            }
            1 if shape.len() == 1 => {
                let (ids, mode) = self.indices(&shape, groups, &["clip"]);
                format!("einsum(\"rk,rkn->rn\", {x}, take({w}, {ids}, axis: 0{mode}))")
            }
            _ => {
                let (ids, mode) = self.indices(&shape, groups, &["clip"]);
                format!("gather_matmul({x}, {w}, {ids}{mode})")
            }
        };
        shape.push(width);
        (format!("{product} * 0.25"), shape)
    }

    /// A convolution, a transposed one or a pool.
    fn window(&mut self, value: &Value) -> Option<(String, Vec<u64>)> {
        let (x, mut shape, pools) = (&value.text, value.shape.clone(), self.rng.u8(0..3) == 0);
        (shape.len() <= 5).then_some(())?;
        let mut list = |range: std::ops::RangeInclusive<u64>| {
            shape[2..].iter().map(|_| self.rng.u64(range.clone())).collect::<Vec<u64>>()
        };
        let (taps, stride, dilation) = (list(1..=4), list(1..=3), list(1..=if pools { 1 } else { 2 }));
        let pad: Vec<u64> = taps.iter().map(|taps| self.rng.u64(0..=taps / 2)).collect();
        let is_transposed = !pools && self.rng.u8(0..3) == 0;
        for (dim, size) in shape[2..].iter_mut().enumerate() {
            let reach = (taps[dim] - 1) * dilation[dim] + 1;
            *size = match is_transposed {
                true => ((*size - 1) * stride[dim] + reach).checked_sub(2 * pad[dim] + 1)? + 1,
                false => (*size + 2 * pad[dim]).checked_sub(reach)? / stride[dim] + 1,
            };
        }
        if pools {
            return Some((format!("max_pool({x}, size: {taps:?}, stride: {stride:?}, pad: {pad:?})"), shape));
        }
        let groups = if shape[1] % 2 == 0 && self.rng.bool() { 2 } else { 1 };
        let channels = std::mem::replace(&mut shape[1], groups * self.rng.u64(1..4));
        let (function, of_channels) = match is_transposed {
            true => ("conv_transpose", [channels, shape[1] / groups]),
            false => ("conv", [shape[1], channels / groups]),
        };
        let w = self.like(&[&of_channels, &taps[..]].concat()).text;
        let settings = format!("stride: {stride:?}, pad: {pad:?}, dilation: {dilation:?}, groups: {groups}");
        Some((format!("{function}({x}, {w}, {settings}) * 0.125"), shape))
    }

    fn view(&mut self, value: &Value, axis: usize) -> Option<(String, Vec<u64>, bool)> {
        let (x, mut shape, size) = (&value.text, value.shape.clone(), value.shape[axis]);
        let (colons, mut is_exact) = (":, ".repeat(axis), true);
        let text = match self.rng.u8(0..10) {
            0 | 1 => {
                let mut left: u64 = shape.drain(axis..shape.len().min(axis + self.rng.usize(1..4))).product();
                for _ in 0..self.rng.usize(0..3).min(5usize.saturating_sub(shape.len())) {
                    shape.insert(
                        axis,
                        self.rng.choice((1..=left).filter(|size| left.is_multiple_of(*size)).collect::<Vec<_>>())?,
                    );
                    left /= shape[axis];
                }
                shape.insert(axis, left);
                format!("reshape({x}, {shape:?})")
            }
            2 => {
                let mut order: Vec<usize> = (0..shape.len()).collect();
                self.rng.shuffle(&mut order);
                shape = order.iter().map(|&dim| shape[dim]).collect();
                format!("transpose({x}, {order:?})")
            }
            3 | 4 if size > 0 => {
                let (start, step) = (self.rng.u64(..size), [1, 1, 1, 2, 3, -1, -2i64][self.rng.usize(..7)]);
                let end = self.rng.u64(start + 1..=size);
                shape[axis] = if step > 0 { end - start } else { end }.div_ceil(step.unsigned_abs());
                if step > 0 {
                    format!("{x}[{colons}{start}:{end}:{step}]")
                } else {
                    format!("{x}[{colons}{}::{step}]", end - 1)
                }
            }
            5 => {
                let widths: Vec<[u64; 2]> = (0..shape.len())
                    .map(|dim| [(); 2].map(|()| self.rng.u64(0..4) * u64::from(dim == axis || self.rng.u8(0..4) == 0)))
                    .collect();
                shape.iter_mut().zip(&widths).for_each(|(size, [before, after])| *size += before + after);
                format!("pad({x}, {widths:?}, value: -0.5)")
            }
            6 if size > 1 => {
                let at = self.rng.u64(1..size);
                format!("concat([{x}[{colons}{at}:], -{x}[{colons}:{at}]], axis: {axis})")
            }
            7 if size >= 3 => {
                (shape[axis], is_exact) = (size / 3, false);
                let [q, k, v] =
                    [0, 1, 2].map(|part| format!("{x}[{colons}{}:{}]", part * shape[axis], (part + 1) * shape[axis]));
                format!("tanh({q}) * {k} + {v}")
            }
            8 if shape.len() < 5 => {
                shape.insert(0, self.size());
                format!("broadcast({x}, {shape:?})")
            }
            _ => {
                let mut parts = vec![x.clone()];
                for _ in 0..[1, 1, 2, 9][self.rng.usize(..4)] {
                    let mut other = value.shape.clone();
                    other[axis] = self.size().min(8);
                    shape[axis] += other[axis];
                    let part = self.like(&other);
                    is_exact &= part.is_exact;
                    parts.push(part.text);
                }
                self.rng.shuffle(&mut parts);
                format!("concat([{}], axis: {axis})", parts.join(", "))
            }
        };
        Some((text, shape, is_exact))
    }

    fn lookup(&mut self, value: &Value, axis: usize) -> Option<(String, Vec<u64>)> {
        let (x, mut shape, size) = (&value.text, value.shape.clone(), value.shape[axis]);
        (size > 0 && shape.len() < 5).then_some(())?;
        let rank = self.rng.usize(0..3);
        let (picks, length) = (self.shape(rank), self.rng.u64(1..=size));
        let picked = [&shape[..axis], &picks, &shape[axis + 1..]].concat();
        (picked.iter().product::<u64>() <= MOST_ELEMENTS).then_some(())?;
        let text = match self.rng.u8(0..5) {
            0 => {
                shape = picked;
                let (ids, mode) = self.indices(&picks, size, &["clip"]);
                format!("take({x}, {ids}, axis: {axis}{mode})")
            }
            1 => {
                shape[axis] = self.size();
                let (ids, mode) = self.indices(&shape, size, &["clip"]);
                format!("take_along_axis({x}, {ids}, axis: {axis}{mode})")
            }
            2 => {
                let (ids, mode) = self.indices(&picks, size, &["clip", "drop"]);
                format!("scatter_add({x}, {ids}, {} * 0.25, axis: {axis}{mode})", self.like(&picked).text)
            }
            3 => {
                shape[axis] = length;
                let (start, mode) = self.indices(&[], size - length + 1, &["clip"]);
                format!("dynamic_slice({x}, {start}, size: {length}, axis: {axis}{mode})")
            }
            _ => {
                let patch = self.like(&[&shape[..axis], &[length], &shape[axis + 1..]].concat()).text;
                let (start, mode) = self.indices(&[], size - length + 1, &["clip", "drop"]);
                let is_state = x.starts_with('s');
                let updated = format!("update({x}, {patch}, {start}, axis: {axis}{mode})");
                self.body += &if is_state { format!("    {x} = {updated};\n") } else { String::new() };
                if is_state { x.clone() } else { updated }
            }
        };
        Some((text, shape))
    }
}
