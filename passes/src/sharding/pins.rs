//! What pins demand of each axis of a mesh.

use tg_ir::ids::AxisId;
use tg_ir::layout::{IndexSet, Pin, Placement, ShardRanges};

/// Where an axis of the searched mesh lies in the declared one. The search may divide a declared axis, so that 8
/// devices can be 2 × 4 for one op, and a pin then still puts the same elements on the same devices.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct DeclaredAxis {
    /// The sizes of all declared axes.
    pub sizes: Vec<usize>,
    pub axis: AxisId,
    /// How many consecutive coordinates of the declared axis each coordinate of this one stands for.
    pub inner: usize,
}

impl DeclaredAxis {
    /// The placement that `pin` fixes along an axis of `ways` coordinates, unless it leaves that axis free.
    pub fn pinned_placement(&self, pin: &Pin, shape: &[u64], ways: usize) -> Option<Placement> {
        for (dim, axes) in pin.dims.iter().enumerate() {
            let axes = axes.as_deref().unwrap_or_default();
            let Some(depth) = axes.iter().position(|&axis| axis == self.axis) else { continue };
            let outer: Vec<usize> = axes[..depth].iter().map(|axis| self.sizes[axis.index()]).collect();
            let declared = ShardRanges::even(shape[dim], &outer, self.sizes[self.axis.index()]);
            let mut runs = vec![Vec::new(); ways];
            for (coordinate, set) in declared.0.iter().enumerate() {
                runs[coordinate / self.inner % ways].extend(set.runs());
            }
            return Some(Placement::split(dim, runs.into_iter().map(|runs| IndexSet::new(shape[dim], runs)).collect()));
        }
        pin.dims.iter().all(Option::is_some).then_some(Placement::Replicated)
    }
}

/// Whether a pin allows `placement` along an axis that it leaves free.
pub fn leaves_room_for(pin: &Pin, placement: &Placement) -> bool {
    match placement {
        Placement::Replicated => true,
        Placement::Split { dim, .. } => pin.dims[*dim].is_none(),
        Placement::Partial(_) => false,
    }
}
