//! Synthetic problems shaped like those of extraction: a stack of transformer layers, with or without its backward
//! pass, in which every op splits one of its factors, or none, on each axis of a mesh. Costs are rough picoseconds.

use std::collections::HashMap;

use tg_passes::solve::{DecisionVariable, Edge, MemoryUsage, PairwiseProblem};

/// One layer as (result, its dimensions, operands). An operand in capitals is a weight with those dimensions.
const LAYER: [(&str, &str, &[&str]); 17] = [
    ("square", "bs", &["x"]),
    ("normed", "bsd", &["x", "square", "D"]),
    ("q", "bsh", &["normed", "DH"]),
    ("k", "bsh", &["normed", "DH"]),
    ("v", "bsh", &["normed", "DH"]),
    ("q", "bsh", &["q", "position"]),
    ("k", "bsh", &["k", "position"]),
    ("mixed", "bsh", &["q", "k", "v"]),
    ("out", "bsd", &["mixed", "HD"]),
    ("x", "bsd", &["x", "out"]),
    ("square", "bs", &["x"]),
    ("normed", "bsd", &["x", "square", "D"]),
    ("gate", "bsf", &["normed", "DF"]),
    ("up", "bsf", &["normed", "DF"]),
    ("gate", "bsf", &["gate", "up"]),
    ("out", "bsd", &["gate", "FD"]),
    ("x", "bsd", &["x", "out"]),
];

/// The size of each mesh axis, and the picoseconds that a byte takes along it.
const AXES: [(u64, u64); 3] = [(4, 3), (2, 4), (4, 20)];

struct Op {
    dimensions: String,
    operands: Vec<usize>,
}

fn elements(dimensions: &str) -> u64 {
    let extent = |dimension| match dimension {
        'b' => 8,
        's' => 1024,
        'f' => 14336,
        _ => 4096,
    };
    dimensions.chars().map(extent).product()
}

fn forward(layers: usize) -> Vec<Op> {
    let source = |dimensions: &str| Op { dimensions: dimensions.to_lowercase(), operands: Vec::new() };
    let mut ops = vec![source("bsd"), source("s")];
    let mut names = HashMap::from([("x", 0), ("position", 1)]);
    for (name, dimensions, operands) in LAYER.into_iter().cycle().take(layers * LAYER.len()) {
        let mut find = |operand: &&str| {
            names.get(operand).copied().unwrap_or_else(|| {
                ops.push(source(operand));
                ops.len() - 1
            })
        };
        let operands = operands.iter().map(&mut find).collect();
        names.insert(name, ops.len());
        ops.push(Op { dimensions: dimensions.into(), operands });
    }
    ops
}

/// Appends the gradient of every value but the inputs, and the update of every weight.
fn backward(ops: &mut Vec<Op>) {
    let mut gradients = HashMap::from([(ops.len() - 1, ops.len() - 1)]);
    for index in (2..ops.len()).rev() {
        let (gradient, operands) = (gradients[&index], ops[index].operands.clone());
        if operands.is_empty() {
            ops.push(Op { dimensions: ops[index].dimensions.clone(), operands: vec![index, gradient] });
        }
        for &operand in operands.iter().filter(|&&operand| operand >= 2) {
            let others = operands.iter().copied().filter(|&other| other != operand);
            let inputs = others.chain([gradient]).chain(gradients.insert(operand, ops.len())).collect();
            ops.push(Op { dimensions: ops[operand].dimensions.clone(), operands: inputs });
        }
    }
}

/// The number of pieces into which a strategy cuts a value with these dimensions.
fn pieces(strategy: &[char], dimensions: &str) -> u64 {
    strategy.iter().zip(AXES).filter(|(factor, _)| dimensions.contains(**factor)).map(|(_, axis)| axis.0).product()
}

/// The time to bring a value from the layout in which one strategy makes it to the layout in which another reads it.
fn transfer(dimensions: &str, made: &[char], read: &[char]) -> u64 {
    let bytes = 2 * elements(dimensions) / pieces(made, dimensions).min(pieces(read, dimensions));
    let on_axis = |((&made, &read), (size, pace)): ((&char, &char), (u64, u64))| {
        let round = 2_000_000 + bytes * pace * (size - 1) / size;
        match (made, dimensions.contains(made), dimensions.contains(read)) {
            ('-', ..) => 0,
            (_, true, true) if made == read => 0,
            (_, true, true) => 2_000_000 + round / size,
            (_, false, false) => 2 * round,
            _ => round,
        }
    };
    made.iter().zip(read).zip(AXES).map(on_axis).sum()
}

/// The problem for a number of layers on a mesh of one to three axes, with no limit set.
pub fn problem(layers: usize, axes: usize, training: bool) -> PairwiseProblem {
    let mut ops = forward(layers);
    if training {
        backward(&mut ops);
    }
    let mut problem = PairwiseProblem::default();
    let mut strategies: Vec<Vec<Vec<char>>> = Vec::new();
    for (index, op) in ops.iter().enumerate() {
        let read = op.operands.iter().flat_map(|&operand| ops[operand].dimensions.chars());
        let mut factors: Vec<char> = read.chain(op.dimensions.chars()).chain(['-']).collect();
        factors.sort_unstable();
        factors.dedup();
        let extend = |strategy: &Vec<char>| factors.iter().map(|&f| [&strategy[..], &[f]].concat()).collect::<Vec<_>>();
        let own = (0..axes).fold(vec![Vec::new()], |partial, _| partial.iter().flat_map(extend).collect());
        let factors: String = factors[1..].iter().collect();
        let work = elements(&factors) / if factors.len() > 3 { 300 } else { 1 } * op.operands.len().min(2) as u64;
        problem.variables.push(DecisionVariable { costs: own.iter().map(|s| work / pieces(s, &factors)).collect() });
        let bytes = own.iter().map(|s| 2 * elements(&op.dimensions) / pieces(s, &op.dimensions)).collect();
        let interval = if op.operands.is_empty() { 0..ops.len() as u64 } else { index as u64..index as u64 + 1 };
        problem.usages.push(MemoryUsage { variable: index, interval, bytes });
        for &operand in &op.operands {
            let row = |made| own.iter().map(|read| transfer(&ops[operand].dimensions, made, read)).collect::<Vec<_>>();
            let costs = strategies[operand].iter().flat_map(|made| row(made)).collect();
            problem.edges.push(Edge { ends: [operand, index], costs });
            let live = &mut problem.usages[operand].interval;
            live.end = live.end.max(index as u64 + 1);
        }
        strategies.push(own);
    }
    problem
}
