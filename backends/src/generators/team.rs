//! The GPU threads that share a row, and how they join their totals: by shuffles within a warp, and through shared
//! memory between warps.

use crate::builder::{Element, Special, Value};
use std::cell::Cell;
use tg_ir::kernel::WARP_SIZE;

pub struct Team<'k> {
    pub size: u32,
    /// The distance between the thread numbers of consecutive members.
    spacing: u32,
    pub member: Value<'k>,
    /// Whether the team has a row. One that has none still takes part in barriers and shuffles.
    pub present: Value<'k>,
    region_bytes: u32,
    /// Joins take turns at two regions of shared memory, so that each needs only one barrier.
    joins: Cell<u32>,
}

impl<'k> Team<'k> {
    pub fn new(size: u32, spacing: u32, member: Value<'k>, present: Value<'k>, region_bytes: u32) -> Self {
        Self { size, spacing, member, present, region_bytes, joins: Cell::new(0) }
    }

    /// Gives every member the total of all their values. A loop must join an even number of times.
    pub fn join(&self, mut total: Value<'k>, step: impl Fn(Value<'k>, Value<'k>) -> Value<'k>) -> Value<'k> {
        let (k, ty, reach) = (total.k, total.ty, self.spacing * self.size);
        for distance in (self.spacing.ilog2()..reach.min(WARP_SIZE).ilog2()).map(|bit| 1 << bit) {
            let exchange = |word: Value<'k>| k.special(Special::Exchange(distance), &[word], word.ty);
            total = step(total, total.reinterpret(Element::I32).map_lanes(exchange).reinterpret(ty.element));
        }
        // Each part is a run of threads in which a team has one distinct total left.
        let part = self.spacing.max(WARP_SIZE);
        if reach <= part {
            return total;
        }
        let region = k.scratch((self.joins.replace(self.joins.get() + 1) % 2 * self.region_bytes).into(), ty.element);
        let slot = |part: Value<'k>| region.at((part * self.spacing + k.thread() % self.spacing) * ty.lanes);
        k.when((k.thread() % part).lt(self.spacing), || slot(k.thread() / part).store(total));
        k.barrier();
        let first = k.thread() / reach * (reach / part);
        (0..reach / part).map(|other| slot(first + other).load(ty.lanes)).reduce(step).unwrap_or(total)
    }
}
