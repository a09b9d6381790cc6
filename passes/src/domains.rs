//! Works out which values an entry's inputs and a module's params should have, so that made-up ones give a meaningful result.
//!
//! It walks back from each op that is defined for only some operands. The answer is a good guess, not a proof.

use crate::intervals::intervals;
use tg_ir::check::{CheckedTensor, Interval, RangeCheck};
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::ValueId;
use tg_ir::module::{Entry, Module};
use tg_ir::op::{Elementwise, Op, Reduction};
use tg_ir::plan::{Plan, Port, ValueDomain};

/// Gives the ports of a plan of `module` their domains.
pub fn annotate(plan: &mut Plan, module: &Module) {
    for (entry, signature) in module.entries.iter().zip(&mut plan.entries) {
        for ((_, node), domain) in entry.graph.nodes().zip(domains(entry)) {
            let narrow = |port: &mut Port| port.domain = both(port.domain, domain);
            match node.op {
                Op::Input(number) => narrow(&mut signature.inputs[number]),
                Op::Read(storage) if domain != ValueDomain::Any => {
                    let name = &module.storage[storage.index()].name;
                    let ports = plan.storage.iter_mut().map(|stored| &mut stored.port);
                    ports.filter(|port| port.name == *name).for_each(narrow);
                }
                _ => {}
            }
        }
    }
}

/// What suits two uses. Where nothing does, the `first` has its way.
fn both(first: ValueDomain, second: ValueDomain) -> ValueDomain {
    match (first, second) {
        (ValueDomain::Integers(a), ValueDomain::Integers(b)) => ValueDomain::Integers(a.intersection(b).unwrap_or(a)),
        (ValueDomain::Any, _) => second,
        _ => first,
    }
}

fn domains(entry: &Entry) -> Vec<ValueDomain> {
    let graph = &entry.graph;
    let known = intervals(graph);
    let mut domains = vec![ValueDomain::Any; graph.len()];
    for RangeCheck { tensor, rule } in &entry.checks {
        // The first interval is the ordinary one, of which indices that count from the end are left out.
        if let (CheckedTensor::Computed(value), Some(&allowed)) = (tensor, rule.allowed.first()) {
            let usual = allowed.intersection(Interval::new(0, i64::MAX)).unwrap_or(allowed);
            domains[value.index()] = both(domains[value.index()], ValueDomain::Integers(usual));
        }
    }
    for (value, node) in graph.nodes().rev() {
        for (number, operand) in node.operands.iter().enumerate() {
            let dtype = graph[*operand].ty.dtype;
            let wanted = if dtype.is_float() {
                if must_be_positive(graph, node, number, domains[value.index()]) {
                    ValueDomain::Positive
                } else {
                    ValueDomain::Any
                }
            } else if dtype.is_integer() {
                let own = if let ValueDomain::Integers(own) = domains[value.index()] { Some(own) } else { None };
                wanted_integers(graph, node, number, own, &known).map_or(ValueDomain::Any, ValueDomain::Integers)
            } else {
                ValueDomain::Any
            };
            domains[operand.index()] = both(domains[operand.index()], wanted);
        }
    }
    domains
}

/// `own` is the domain of the node's result.
fn must_be_positive(graph: &Graph, node: &Node, operand: usize, own: ValueDomain) -> bool {
    use Elementwise::*;
    let constant =
        |value: ValueId| if let Op::Constant(number) = graph[value].op { Some(number.as_f64()) } else { None };
    match &node.op {
        Op::Map(Sqrt | Rsqrt | Log) => true,
        Op::Map(Pow) => operand == 0 && constant(node.operands[1]).is_none_or(|power| power.fract() != 0.0),
        _ if own != ValueDomain::Positive => false,
        Op::Map(Mul | Div) => constant(node.operands[1 - operand]).is_some_and(|factor| factor > 0.0),
        Op::Map(function) => matches!(function, Add | Cast | Broadcast),
        op => op.is_view() || matches!(op, Op::Pin(_) | Op::Concat { .. } | Op::Gather(_)),
    }
}

/// What an operand should keep to, if the node's result is to keep to `own`.
fn wanted_integers(
    graph: &Graph,
    node: &Node,
    operand: usize,
    own: Option<Interval>,
    known: &[Option<Interval>],
) -> Option<Interval> {
    if let (Some(dim), 1) = (node.op.looked_up(), operand) {
        return Some(Interval::new(0, graph[node.operands[0]].ty.shape[dim].saturating_sub(1) as i64));
    }
    let elements = graph[node.operands[operand]].ty.elements();
    let terms = match node.op {
        Op::Scan { axis } => node.ty.shape[axis],
        Op::Reduce { reduction: Reduction::Sum, .. } => elements / node.ty.elements().max(1),
        _ => 1,
    };
    if terms > 1 {
        return Some(Interval::new(own?.least / terms as i64, own?.greatest / terms as i64));
    }
    let Op::Map(function) = node.op else { return own };
    let other = || known[node.operands[1 - operand].index()];
    let is_free = |other: Interval| other == Interval::of_type(node.ty.dtype);
    let wanted = match (function, operand) {
        (Elementwise::Index, 0) => Interval::new(0, known[node.operands[2].index()]?.greatest),
        // Two unknown terms share the room.
        (Elementwise::Add, _) if is_free(other()?) => Interval::new((own?.least + 1) / 2, own?.greatest / 2),
        (Elementwise::Add, _) => {
            Interval::new(own?.least.checked_sub(other()?.least)?, own?.greatest.checked_sub(other()?.greatest)?)
        }
        (Elementwise::Sub, 0) if !is_free(other()?) => {
            Interval::new(own?.least.checked_add(other()?.greatest)?, own?.greatest.checked_add(other()?.least)?)
        }
        (Elementwise::Mul, _) if other()?.least >= 0 => {
            let factor = other()?.greatest.max(1);
            Interval::new(own?.least / factor, own?.greatest / factor)
        }
        (Elementwise::FloorDiv, 0) if other()?.least > 0 => {
            let divisor = other()?.least;
            Interval::new(
                own?.least.checked_mul(divisor)?,
                own?.greatest.checked_mul(divisor)?.checked_add(divisor - 1)?,
            )
        }
        // No dividend is better than another.
        (Elementwise::Mod, 0) => return None,
        _ => own?,
    };
    (wanted.least <= wanted.greatest).then_some(wanted)
}
