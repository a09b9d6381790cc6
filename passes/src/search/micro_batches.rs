//! The classes along which an entry can be cut into micro-batches: its batch, and any other that no op mixes.

use super::classes::{ClassId, ClassKind, ClassKinds, Digit, DimensionClasses};
use crate::pipeline::batch_dim::BatchDigit;
use crate::pipeline::micro_batch::{MixesBatch, PassOrder, check_micro_batches};
use std::cell::OnceCell;
use tg_ir::module::{Entry, Module};
use tg_ir::op::Op;

/// A class other than the batch must have this share of the work of the class that has most.
const MIN_WORK_SHARE: f64 = 0.5;

pub struct MicroBatchClass {
    pub class: ClassId,
    /// What the number of micro-batches must divide.
    pub size: u64,
    pub is_batch: bool,
    /// For each input, where it has the class.
    pub inputs: Vec<Option<BatchDigit>>,
    verdict: OnceCell<Result<PassOrder, MixesBatch>>,
}

impl MicroBatchClass {
    /// Fails if a matmul would have to wait for all micro-batches of `entry`, whose class this is.
    pub fn check(&self, entry: &Entry) -> Result<PassOrder, MixesBatch> {
        let fewest = (2..=self.size).find(|&count| self.size.is_multiple_of(count)).unwrap_or(1);
        *self.verdict.get_or_init(|| check_micro_batches(entry, fewest, &self.inputs))
    }
}

/// Those of one entry, its batch first.
pub fn micro_batch_classes(
    module: &Module,
    classes: &DimensionClasses,
    kinds: &ClassKinds,
    entry: usize,
) -> Vec<MicroBatchClass> {
    // Each input's dimensions, as their digits.
    let mut inputs: Vec<Vec<&[Digit]>> = vec![Vec::new(); module.entries[entry].inputs.len()];
    for (value, node) in module.entries[entry].graph.nodes() {
        if let Op::Input(input) = node.op {
            inputs[input] = (0..node.ty.rank()).map(|dim| classes.digits(entry, value, dim)).collect();
        }
    }
    let all_digits = || inputs.iter().flatten().copied().flatten();
    let most_work = all_digits().map(|digit| kinds.work(digit.class)).fold(0.0, f64::max);
    let is_other_candidate = |digit: &&Digit| {
        kinds.kind(digit.class) == ClassKind::Context
            && kinds.is_unmixed(digit.class)
            && kinds.work(digit.class) >= MIN_WORK_SHARE * most_work
    };
    // Micro-batches are strided, so it is the innermost digit of a batch that is cut.
    let batch = kinds.batch_digits(module, classes, entry).last();

    let mut found: Vec<MicroBatchClass> = Vec::new();
    for digit in batch.into_iter().chain(all_digits().filter(is_other_candidate)) {
        if found.iter().all(|known| known.class != digit.class) {
            found.push(MicroBatchClass {
                class: digit.class,
                size: digit.size,
                is_batch: Some(digit) == batch,
                inputs: inputs.iter().map(|dims| position_of(dims, digit)).collect(),
                verdict: OnceCell::new(),
            });
        }
    }
    found
}

fn position_of(dims: &[&[Digit]], wanted: &Digit) -> Option<BatchDigit> {
    dims.iter().enumerate().find_map(|(dim, digits)| {
        let place = digits.iter().position(|digit| digit == wanted)?;
        Some(BatchDigit { dim, stride: digits[place + 1..].iter().map(|inner| inner.size).product() })
    })
}
