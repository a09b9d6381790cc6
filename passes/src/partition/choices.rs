//! The values of all entries, each with the equivalent ways to compute it.

use super::algebra;
use crate::fuse::stored_values;
use crate::pipeline::batch_dim::batch_size;
use crate::pipeline::is_pass_through;
use crate::precision::needs_exact_partials;
use std::sync::Arc;
use tg_ir::graph::Origin;
use tg_ir::ids::StorageId;
use tg_ir::layout::Pin;
use tg_ir::microbatch::Phase;
use tg_ir::module::Module;
use tg_ir::op::{Op, ShardingRule};
use tg_ir::types::TensorType;

/// Entry after entry, and each value after the operands of all its forms.
#[derive(Clone, Debug, Default)]
pub struct Choices {
    pub values: Vec<Value>,
    /// For each entry, the values that the host fetches: its outputs, and those that are checked.
    pub outputs: Vec<Vec<usize>>,
    /// For each entry, the size of its batch, and the number of its micro-batches.
    pub batches: Vec<(u64, u64)>,
}

#[derive(Clone, Debug)]
pub struct Value {
    pub entry: usize,
    pub ty: TensorType,
    /// The first is the one that the source has, if it has this value.
    pub forms: Vec<Form>,
    pub origin: Origin,
    pub phase: Phase,
    pub stage: u32,
    /// How often it is computed in one call.
    pub turns: u64,
    pub name: Option<Arc<str>>,
    pub pin: Option<Pin>,
    /// The param or state that this is the old or the new value of.
    pub storage: Option<StorageId>,
    /// Whether fusion is likely to leave it in memory.
    pub is_stored: bool,
    /// Whether it is needed whichever forms are chosen.
    pub is_required: bool,
    /// Whether no partial sum of it may be rounded to its 16 bits.
    pub has_exact_parts: bool,
}

/// One way to compute a value. A `Reshard` stands for handing a result to the host or to a stored tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Form {
    pub op: Op,
    pub operands: Vec<usize>,
}

impl Value {
    pub fn op(&self) -> &Op {
        &self.forms[0].op
    }

    /// Constants are replicated, and take no part in the search.
    pub fn is_constant(&self) -> bool {
        matches!(self.op(), Op::Constant(_))
    }

    pub fn is_write(&self) -> bool {
        self.storage.is_some() && *self.op() == Op::Reshard
    }
}

impl Choices {
    /// The values of a simplified module. With `exact_math`, no form that rounds differently is among the choices.
    pub fn new(module: &Module, exact_math: bool) -> Self {
        let mut this = Self::default();
        for (number, entry) in module.entries.iter().enumerate() {
            let stored = stored_values(entry);
            let first = this.values.len();
            let (classes, class_of) = algebra::equivalents(entry, !exact_math);
            let exact_parts = needs_exact_partials(entry, exact_math);
            for algebra::Class { ty, mut forms, source, is_original } in classes {
                forms.iter_mut().flat_map(|form| &mut form.operands).for_each(|operand| *operand += first);
                let node = &entry.graph[source];
                let (pin, storage) = match &forms[0].op {
                    Op::Input(input) => (entry.inputs[*input].pin.clone(), None),
                    Op::Read(storage) => (module.storage[storage.index()].pin.clone(), Some(*storage)),
                    Op::Pin(pin) => (Some(pin.clone()), None),
                    _ => (None, None),
                };
                let is_stored = if is_original { stored[source.index()] } else { !forms[0].op.is_view() };
                let is_required = matches!(forms[0].op, Op::Input(_));
                let name = node.name.clone().filter(|_| is_original);
                this.values.push(Value {
                    entry: number,
                    ty,
                    forms,
                    origin: node.origin,
                    phase: node.phase,
                    stage: node.stage,
                    turns: entry.runs(node.phase),
                    name,
                    pin,
                    storage,
                    is_stored,
                    is_required,
                    has_exact_parts: exact_parts[source.index()],
                });
            }
            let outputs =
                entry.fetched().map(|value| this.hand_over(first + class_of[value.index()], None, module)).collect();
            this.outputs.push(outputs);
            this.batches.push((batch_size(entry), entry.runs(Phase::Forward)));
            for &(storage, value) in &entry.writes {
                this.hand_over(first + class_of[value.index()], Some(storage), module);
            }
        }
        for number in (0..this.values.len()).rev() {
            let Value { forms, is_required, .. } = &this.values[number];
            let is_common = |operand: &usize| *is_required && forms.iter().all(|form| form.operands.contains(operand));
            for operand in forms[0].operands.iter().copied().filter(is_common).collect::<Vec<_>>() {
                this.values[operand].is_required = true;
            }
        }
        this
    }

    /// Makes `value` an output, or the new value of `storage`. An output that has a layout of its own goes out in it.
    fn hand_over(&mut self, value: usize, storage: Option<StorageId>, module: &Module) -> usize {
        self.values[value].is_required = true;
        let source = &self.values[value];
        if storage.is_none() && matches!(source.op(), Op::Pin(_) | Op::Input(_) | Op::Read(_)) {
            return value;
        }
        let forms = vec![Form { op: Op::Reshard, operands: vec![value] }];
        let pin = storage.and_then(|storage| module.storage[storage.index()].pin.clone());
        let phase = if module.entries[source.entry].micro_batching.is_some() { Phase::Update } else { source.phase };
        self.values.push(Value {
            forms,
            pin,
            storage,
            name: None,
            is_stored: false,
            phase,
            turns: 1,
            ..source.clone()
        });
        self.values.len() - 1
    }

    pub fn sharding(&self, value: &Value, form: &Form) -> ShardingRule {
        let operands = form.operands.iter().map(|&operand| (&self.values[operand].ty, self.values[operand].op()));
        let mut sharding = ShardingRule::new(&form.op, operands, &value.ty);
        sharding.requires_exact_partials = value.has_exact_parts;
        sharding
    }

    /// The stored tensor of several dimensions that `value` is, perhaps in another shape or type.
    pub fn weight(&self, mut value: usize) -> Option<StorageId> {
        while is_pass_through(self.values[value].op()) {
            value = self.values[value].forms[0].operands[0];
        }
        self.values[value].storage.filter(|_| self.values[value].ty.rank() > 1)
    }

    /// The value whose memory `value` is read from, looking through reshapes and transposes.
    pub fn behind_views(&self, mut value: usize) -> &Value {
        while !self.values[value].is_stored
            && (self.values[value].op().is_alias() || matches!(self.values[value].op(), Op::Transpose(_)))
        {
            value = self.values[value].forms[0].operands[0];
        }
        &self.values[value]
    }
}
