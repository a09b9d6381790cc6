//! What pins demand of each axis of a mesh.

use tg_ir::ids::AxisId;
use tg_ir::layout::{IndexSet, Pin, Placement, ShardRanges};

/// Where an axis of the searched mesh lies in the declared one. The search may divide a declared axis, so that 8
/// devices can be 2 × 4 for one op, and a pin then still puts the same elements on the same devices.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Declared {
    /// The sizes of all declared axes.
    pub sizes: Vec<usize>,
    pub axis: AxisId,
    /// How many consecutive coordinates of the declared axis each coordinate of this one stands for.
    pub inner: usize,
}

impl Declared {
    /// The part that `pin` fixes along an axis of `ways` coordinates, unless it leaves that axis free.
    pub fn fixed(&self, pin: &Pin, shape: &[u64], ways: usize) -> Option<Placement> {
        for (dim, axes) in pin.dims.iter().enumerate().filter_map(|(dim, axes)| Some((dim, axes.as_ref()?))) {
            if let Some(depth) = axes.iter().position(|&axis| axis == self.axis) {
                let outer: Vec<usize> = axes[..depth].iter().map(|axis| self.sizes[axis.index()]).collect();
                let whole = ShardRanges::even(shape[dim], &outer, self.sizes[self.axis.index()]);
                let set = |coordinate: usize| {
                    let own = whole.0.iter().enumerate().filter(|(at, _)| at / self.inner % ways == coordinate);
                    IndexSet::new(shape[dim], own.flat_map(|(_, set)| set.runs()))
                };
                return Some(Placement::split(dim, (0..ways).map(set).collect()));
            }
        }
        pin.dims.iter().all(Option::is_some).then_some(Placement::Replicated)
    }
}

/// Whether a pin allows `part` along an axis that it leaves free.
pub fn leaves_room_for(pin: &Pin, part: &Placement) -> bool {
    match part {
        Placement::Replicated => true,
        Placement::Split { dim, .. } => pin.dims[*dim].is_none(),
        Placement::Partial(_) => false,
    }
}
