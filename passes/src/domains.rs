//! Works out which values an entry's inputs and a module's params should have, so that random ones give a meaningful
//! result: token ids within the vocabulary, and variances that are positive.
//!
//! It walks back from each op that is defined for only some operands. The answer is a good guess, not a proof.

use crate::intervals::{indices_below, value_intervals};
use tg_ir::check::{CheckedTensor, Interval, RangeCheck};
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::ValueId;
use tg_ir::module::{Entry, Module};
use tg_ir::op::{Elementwise, Op, Reduction};
use tg_ir::plan::{Plan, ValueDomain};

/// Gives the ports of a plan of `module` their domains.
pub fn annotate_domains(plan: &mut Plan, module: &Module) {
    for (entry, signature) in module.entries.iter().zip(&mut plan.entries) {
        for ((_, node), domain) in entry.graph.nodes().zip(infer_domains(entry)) {
            match node.op {
                Op::Input(number) => narrow(&mut signature.inputs[number].domain, domain),
                Op::Read(storage) if domain != ValueDomain::Any => {
                    // A plan leaves out unused tensors, so its ids are not those of the module.
                    let name = &module.storage[storage.index()].name;
                    for stored in plan.storage.iter_mut().filter(|stored| stored.port.name == *name) {
                        narrow(&mut stored.port.domain, domain);
                    }
                }
                _ => {}
            }
        }
    }
}

/// Narrows `domain` to suit one more use. If no value suits both, the earlier uses win.
fn narrow(domain: &mut ValueDomain, wanted: ValueDomain) {
    match (*domain, wanted) {
        (ValueDomain::Any, _) => *domain = wanted,
        (ValueDomain::Integers(current), ValueDomain::Integers(wanted)) => {
            *domain = ValueDomain::Integers(current.intersection(wanted).unwrap_or(current));
        }
        _ => {}
    }
}

/// For each value, the domain that its users want of it.
fn infer_domains(entry: &Entry) -> Vec<ValueDomain> {
    let graph = &entry.graph;
    let mut domains = vec![ValueDomain::Any; graph.len()];
    for RangeCheck { tensor, rule } in &entry.checks {
        // The first interval is the ordinary one, of which indices that count from the end are left out.
        if let CheckedTensor::Computed(value) = tensor
            && let Some(&allowed) = rule.allowed.first()
        {
            let usual = allowed.intersection(Interval::new(0, i64::MAX)).unwrap_or(allowed);
            narrow(&mut domains[value.index()], ValueDomain::Integers(usual));
        }
    }
    let inference = DomainInference { graph, bounds: value_intervals(graph) };
    for (value, node) in graph.nodes().rev() {
        let result_domain = domains[value.index()];
        for (number, operand) in node.operands.iter().enumerate() {
            narrow(&mut domains[operand.index()], inference.operand_domain(node, number, result_domain));
        }
    }
    domains
}

/// The rules that lead from the domain of a node's result to that of its operand with some number.
struct DomainInference<'a> {
    graph: &'a Graph,
    /// For each value of integers, the interval that it is known to be in.
    bounds: Vec<Option<Interval>>,
}

impl DomainInference<'_> {
    fn operand_domain(&self, node: &Node, operand: usize, result_domain: ValueDomain) -> ValueDomain {
        let dtype = self.graph[node.operands[operand]].ty.dtype;
        if dtype.is_float() && self.must_be_positive(node, operand, result_domain) {
            return ValueDomain::Positive;
        }
        if dtype.is_integer()
            && let Some(interval) = self.wanted_integers(node, operand, result_domain)
        {
            return ValueDomain::Integers(interval);
        }
        ValueDomain::Any
    }

    fn must_be_positive(&self, node: &Node, operand: usize, result_domain: ValueDomain) -> bool {
        use Elementwise::{Add, Broadcast, Cast, Div, Log, Mul, Pow, Rsqrt, Sqrt};
        match &node.op {
            Op::Map(Sqrt | Rsqrt | Log) => true,
            // A negative base has only whole powers.
            Op::Map(Pow) => operand == 0 && self.constant(node.operands[1]).is_none_or(|power| power.fract() != 0.0),
            // The other ops only pass on what is wanted of their result.
            _ if result_domain != ValueDomain::Positive => false,
            Op::Map(Mul | Div) => self.constant(node.operands[1 - operand]).is_some_and(|factor| factor > 0.0),
            Op::Map(function) => matches!(function, Add | Cast | Broadcast),
            op => op.is_view() || matches!(op, Op::Pin(_) | Op::Concat { .. } | Op::Gather(_)),
        }
    }

    fn constant(&self, value: ValueId) -> Option<f64> {
        match self.graph[value].op {
            Op::Constant(number) => Some(number.as_f64()),
            _ => None,
        }
    }

    fn wanted_integers(&self, node: &Node, operand: usize, result_domain: ValueDomain) -> Option<Interval> {
        // Indices want to be in range whatever is wanted of the result.
        if let Some(dim) = node.op.lookup_dim()
            && operand == 1
        {
            return Some(indices_below(self.graph[node.operands[0]].ty.shape[dim]));
        }
        if node.op == Op::Map(Elementwise::Index) && operand == 0 {
            let last = self.bounds[node.operands[2].index()]?;
            return non_empty(Interval::new(0, last.greatest));
        }

        let ValueDomain::Integers(result) = result_domain else { return None };
        let terms = match node.op {
            Op::Map(function) => return non_empty(self.invert_elementwise(function, node, operand, result)?),
            Op::Scan { axis } => node.ty.shape[axis],
            Op::Reduce { reduction: Reduction::Sum, .. } => {
                self.graph[node.operands[operand]].ty.elements() / node.ty.elements().max(1)
            }
            _ => 1,
        };
        // The terms of a sum share its range equally.
        Some(divide(result, terms.max(1) as i64))
    }

    /// An interval for the operand that keeps the result within `result`, whatever the other operand is. It may be
    /// empty.
    fn invert_elementwise(
        &self,
        function: Elementwise,
        node: &Node,
        operand: usize,
        result: Interval,
    ) -> Option<Interval> {
        use Elementwise::{Add, FloorDiv, Mod, Mul, Sub};
        match (function, operand) {
            (Add | Mul, _) | (Sub | FloorDiv, 0) => {}
            // No dividend is better than another.
            (Mod, 0) => return None,
            _ => return Some(result),
        }
        let other = self.bounds[node.operands[1 - operand].index()]?;
        let is_other_unknown = other == Interval::of_type(node.ty.dtype);
        let Interval { least, greatest } = result;
        Some(match function {
            // Two unknown terms share the range.
            Add if is_other_unknown => Interval::new((least + 1) / 2, greatest / 2),
            Add => Interval::new(least.checked_sub(other.least)?, greatest.checked_sub(other.greatest)?),
            Sub if !is_other_unknown => {
                Interval::new(least.checked_add(other.greatest)?, greatest.checked_add(other.least)?)
            }
            Mul if other.least >= 0 => divide(result, other.greatest.max(1)),
            FloorDiv if other.least > 0 => {
                let divisor = other.least;
                Interval::new(least.checked_mul(divisor)?, greatest.checked_mul(divisor)?.checked_add(divisor - 1)?)
            }
            _ => result,
        })
    }
}

fn divide(interval: Interval, divisor: i64) -> Interval {
    Interval::new(interval.least / divisor, interval.greatest / divisor)
}

fn non_empty(interval: Interval) -> Option<Interval> {
    (interval.least <= interval.greatest).then_some(interval)
}
