//! Lets one kernel write several results of an op: see [`tg_ir::op::MultiResultOp`].
//!
//! The kernel belongs to the result that is earliest in the graph, so it runs before any use of the others. Those are
//! its **further results**. The pass visits them first, and only notes them, and the op's own module then adds a store
//! for each. Which results share a kernel is that module's choice.

use super::Fuser;
use tg_ir::ids::ValueId;

impl Fuser<'_> {
    /// Makes `value` a further result of the kernel of result `index` of the same op, if the graph has that result
    /// earlier. If not, `value` needs a kernel of its own.
    pub(super) fn share_kernel_of_result(&mut self, value: ValueId, index: usize) -> bool {
        let graph = self.graph;
        let mut results = graph.results_with(value).into_iter();
        let Some((_, earlier)) = results.find(|&(result, other)| result.index == index && other < value) else {
            return false;
        };
        let further_results = self.further_results.entry(earlier).or_default();
        // A kernel writes each result once, even if the graph has two nodes for it.
        if further_results.iter().any(|&other| graph[other].op == graph[value].op) {
            return false;
        }
        further_results.insert(0, value);
        self.require_stored(earlier);
        self.log(value, "shares a kernel", "an earlier result of the same op comes from the same loops");
        true
    }

    /// The further results that the kernel of `value` must write.
    pub(super) fn take_further_results(&mut self, value: ValueId) -> Vec<ValueId> {
        self.further_results.remove(&value).unwrap_or_default()
    }
}
