//! The kernel that merges pairs of sorted runs, by the merge path of Odeh, Green, Mwassi, Shmueli and Birk (2012).
//!
//! Each result finds by a binary search how many of the elements before it come from the first run, so all are
//! independent, and a pointwise kernel computes them.

use super::Fuser;
use super::draft::{ElementAccess, KernelDraft};
use super::indexing::{constant_index, linearize, loop_variables};
use super::roots::parallel_loops;
use Elementwise::{Add, And, Eq, Le, Lt, Max, Min, Ne, Or, Select, Sub};
use tg_ir::ids::{ExprId, ValueId};
use tg_ir::kernel::ExprKind;
use tg_ir::op::Elementwise;
use tg_ir::types::{DType, Scalar};

struct MergeKernelBuilder<'a, 'graph> {
    fuser: &'a mut Fuser<'graph>,
    kernel: usize,
    keys: ValueId,
    /// The first key of the pair of runs.
    pair: ElementAccess,
    length: u64,
}

impl Fuser<'_> {
    pub(super) fn start_merge_of_runs(&mut self, value: ValueId) {
        let node = &self.graph[value];
        let shape = &node.ty.shape;
        let loops = parallel_loops(shape);
        let variables = loop_variables(&loops);
        let kernel = self.new_kernel(value, loops, linearize(2, &variables, shape));
        let position = self.kernels[kernel].expr(ExprKind::Index(variables[1].clone()), DType::I32);
        let pair = ElementAccess::at(2, vec![variables[0].clone(), constant_index(2, 0)], shape);
        let keys = node.operands[0];
        self.require_stored(keys);
        let source = MergeKernelBuilder { fuser: self, kernel, keys, pair, length: shape[1] / 2 }.source_of(position);
        self.kernels[kernel].store.value = source;
    }
}

impl MergeKernelBuilder<'_, '_> {
    fn source_of(&mut self, position: ExprId) -> ExprId {
        let [zero, one, length] = [0, 1, self.length].map(|number| self.integer(number));
        let beyond_second = self.arithmetic(Sub, position, length);
        let most = self.arithmetic(Min, position, length);
        let mirror = self.arithmetic(Add, position, length);

        // With `taken` elements of the first run before the position, the next of the second run is at `mirror - taken`.
        let mut taken = self.arithmetic(Max, beyond_second, zero);
        for bit in (0..=self.length.ilog2()).rev() {
            let step = self.integer(1 << bit);
            let further = self.arithmetic(Add, taken, step);
            let candidate = self.arithmetic(Min, further, most);
            let last_of_first = self.arithmetic(Sub, candidate, one);
            let next_of_second = self.arithmetic(Sub, mirror, candidate);
            let is_taken = self.is_in_order(last_of_first, next_of_second);
            taken = self.draft().map(Select, &[is_taken, candidate, taken], DType::I32);
        }

        let of_second = self.arithmetic(Sub, mirror, taken);
        let end = self.integer(2 * self.length);
        let has_first = self.test(Lt, taken, length);
        let lacks_second = self.test(Eq, of_second, end);
        let is_in_order = self.is_in_order(taken, of_second);
        let is_first_next = self.test(And, has_first, is_in_order);
        let takes_first = self.test(Or, is_first_next, lacks_second);
        self.draft().map(Select, &[takes_first, taken, of_second], DType::I32)
    }

    /// Whether the key at `first` may come before that at `second`. NaN is last.
    fn is_in_order(&mut self, first: ExprId, second: ExprId) -> ExprId {
        let [first, second] = [first, second].map(|position| self.key(position));
        let is_at_most = self.test(Le, first, second);
        if !self.draft().dtype(first).is_float() {
            return is_at_most;
        }
        let is_nan = self.test(Ne, second, second);
        self.test(Or, is_at_most, is_nan)
    }

    /// A position may be one past either end of the pair, where its key decides nothing.
    fn key(&mut self, position: ExprId) -> ExprId {
        let [zero, last] = [0, 2 * self.length - 1].map(|number| self.integer(number));
        let position = self.arithmetic(Max, position, zero);
        let position = self.arithmetic(Min, position, last);
        let access = ElementAccess { lookup: Some((position, 1)), dims: None, ..self.pair.clone() };
        self.fuser.use_value(self.kernel, self.keys, access)
    }

    fn integer(&mut self, number: u64) -> ExprId {
        self.draft().constant(Scalar::Int(number as i64), DType::I32)
    }

    fn arithmetic(&mut self, function: Elementwise, left: ExprId, right: ExprId) -> ExprId {
        self.draft().map(function, &[left, right], DType::I32)
    }

    fn test(&mut self, function: Elementwise, left: ExprId, right: ExprId) -> ExprId {
        self.draft().map(function, &[left, right], DType::Bool)
    }

    fn draft(&mut self) -> &mut KernelDraft {
        &mut self.fuser.kernels[self.kernel]
    }
}
