//! The cost of a reshard between two layouts. It mirrors what the communicate pass will do: textbook collectives between
//! even shards, and a direct exchange of what each rank lacks between any others.

use super::layouts::{DimId, LayoutId, LayoutTable, ShardedType};
use super::overlap::Cover;
use crate::cost::{
    AxisSet, Fabric, MAX_LISTED_PEERS, MOST_OF_A_SHARD, MeshLinks, TextbookReshard, is_two_shot_reduction, packing_time,
};
use rustc_hash::FxHashMap;
use tg_ir::ids::AxisId;
use tg_ir::layout::{Mesh, Placement};
use tg_ir::units::{Bytes, Seconds};
use tg_topology::Topology;

/// The nominal cost of a reshard that moves nothing between devices, which keeps needless ones out.
const LOCAL_RESHARD: Seconds = Seconds(20e-9);

/// Shards count as even while the largest is within this factor of an equal share. Padding then makes up the rest.
const MAX_UNEVENNESS: f64 = 1.1;

/// Beyond [`MAX_LISTED_PEERS`], each device may have a program of its own only up to so many devices, and so many values
/// in all their programs.
const MAX_IRREGULAR_DEVICES: usize = 256;
const MAX_IRREGULAR_VALUES: usize = 100_000;

#[derive(Clone, Copy, Debug, Default)]
pub struct ReshardCost {
    pub transfer: Seconds,
    /// The kernels that pack, unpack and add.
    pub kernels: Seconds,
    /// Whether each of very many devices would have peers, and so a program, of its own.
    pub is_irregular: bool,
    /// Whether each device keeps most of its shard, which is then read where it is, and not copied.
    is_in_place: bool,
    can_be_ring: bool,
}

impl ReshardCost {
    /// What it adds to a call, with what can hide its transfer.
    pub fn exposed(&self, cover: Cover) -> Seconds {
        self.kernels + cover.exposed(self.transfer, self.can_be_ring)
    }
}

/// The fabrics of a mesh, each worked out when it is first needed.
pub struct PlacedLinks {
    topology: Topology,
    mesh: Mesh,
    fabrics: FxHashMap<AxisSet, Fabric>,
}

impl MeshLinks for PlacedLinks {
    fn device_count(&self) -> usize {
        self.mesh.devices.len()
    }

    fn fabric(&mut self, axes: AxisSet) -> &Fabric {
        self.fabrics
            .entry(axes)
            .or_insert_with(|| Fabric::along(&self.topology, &self.mesh, &Vec::from_iter(axes.iter())))
    }
}

pub struct ReshardCosts {
    pub links: PlacedLinks,
    /// Whether it would take too long to lower a program for each device.
    must_be_regular: bool,
    /// From each layout to each of its siblings, where that is known.
    known: Vec<Vec<Option<ReshardCost>>>,
    /// For each sample, how many positions it has of both dimensions.
    overlaps: FxHashMap<(DimId, DimId), Vec<f64>>,
}

/// What the axes of a reshard do.
#[derive(Default)]
struct AxisChanges {
    /// Its bytes are yet to be set.
    textbook: TextbookReshard,
    /// All those along which data moves.
    group: AxisSet,
    /// The share of a shard that is left after those that only slice.
    sliced_share: f64,
    packs: bool,
    unpacks: bool,
    /// The product of those of the placements that are given up.
    unevenness: f64,
    /// Whether all shards that change hands are even partitions.
    is_even: bool,
    /// Whether every axis of the group splits the same dimension before and after, as in a halo exchange.
    is_among_neighbours: bool,
}

impl ReshardCosts {
    /// For a module of so many `values`.
    pub fn new(topology: &Topology, mesh: &Mesh, values: usize) -> Self {
        let devices = mesh.devices.len();
        let must_be_regular =
            devices > MAX_LISTED_PEERS && (devices > MAX_IRREGULAR_DEVICES || devices * values > MAX_IRREGULAR_VALUES);
        let links = PlacedLinks { topology: topology.clone(), mesh: mesh.clone(), fabrics: FxHashMap::default() };
        Self { links, must_be_regular, known: Vec::new(), overlaps: FxHashMap::default() }
    }

    /// A value that fusion would not have left in memory must be stored now, and be read again.
    pub fn cost(&mut self, layouts: &LayoutTable, from: LayoutId, to: LayoutId, is_in_memory: bool) -> ReshardCost {
        if from == to {
            return ReshardCost::default();
        }
        self.known.resize(layouts.layout_count(), Vec::new());
        let sibling = layouts[to].sibling;
        let mut cost = match self.known[from.0].get(sibling) {
            Some(&Some(known)) => known,
            _ => {
                let cost = self.work_out(layouts, &layouts[from], &layouts[to]);
                let row = &mut self.known[from.0];
                row.resize(row.len().max(sibling + 1), None);
                row[sibling] = Some(cost);
                cost
            }
        };
        if !is_in_memory && !cost.is_in_place {
            cost.kernels += layouts[from].packing_time;
        }
        cost
    }

    fn work_out(&mut self, layouts: &LayoutTable, from: &ShardedType, to: &ShardedType) -> ReshardCost {
        let changes = AxisChanges::of(layouts, from, to);
        if changes.group.is_empty() || from.most_bytes == 0.0 {
            return ReshardCost { kernels: LOCAL_RESHARD, ..ReshardCost::default() };
        }
        if !changes.is_even || recuts_a_dimension(layouts, from, to, changes.group) {
            return self.direct_exchange(layouts, from, to, &changes);
        }
        let textbook = TextbookReshard { bytes: from.most_bytes * changes.sliced_share, ..changes.textbook };
        let mut kernels = Seconds(0.0);
        if changes.packs {
            kernels += from.packing_time;
        }
        if changes.unpacks {
            kernels += to.packing_time;
        }
        let can_be_ring = textbook.can_be_ring(&mut self.links);
        ReshardCost {
            transfer: textbook.transfer_time(&mut self.links),
            kernels,
            can_be_ring,
            ..ReshardCost::default()
        }
    }

    /// For each sample, the bytes that it has in both layouts.
    fn kept_bytes(&mut self, layouts: &LayoutTable, from: &ShardedType, to: &ShardedType) -> Vec<f64> {
        let mut kept = vec![from.element_bytes; from.bytes.len()];
        for (&before, &after) in from.dims.iter().zip(&to.dims) {
            let lengths = self.overlaps.entry((before.min(after), before.max(after))).or_insert_with(|| {
                layouts[before].sets.iter().zip(&layouts[after].sets).map(|(a, b)| a.overlap(b) as f64).collect()
            });
            for (bytes, length) in kept.iter_mut().zip(lengths) {
                *bytes *= *length;
            }
        }
        kept
    }

    fn direct_exchange(
        &mut self,
        layouts: &LayoutTable,
        from: &ShardedType,
        to: &ShardedType,
        changes: &AxisChanges,
    ) -> ReshardCost {
        let size_of = |axes: AxisSet| axes.iter().map(|axis| layouts.mesh.size(axis)).product::<usize>();
        let replicas = size_of(changes.textbook.all_reduce);
        let partials = replicas * size_of(changes.textbook.reduce_scatter);
        let kept = self.kept_bytes(layouts, from, to);
        let lacking = to.bytes.iter().zip(&kept).map(|(wanted, kept)| wanted * partials as f64 - kept);
        let most_lacking = lacking.clone().fold(0.0, f64::max);
        let keeps_most = |sample: usize| kept[sample] >= MOST_OF_A_SHARD * from.bytes[sample].max(to.bytes[sample]);
        let is_in_place = partials == 1 && (0..kept.len()).all(keeps_most);
        if most_lacking == 0.0 {
            return ReshardCost { kernels: LOCAL_RESHARD, is_in_place, ..ReshardCost::default() };
        }

        // Owners send in proportion to what they hold, and one that holds everything serves everyone.
        let worth_a_step = self.links.fabric(changes.group).bytes_worth_a_step();
        let is_two_shot = is_two_shot_reduction(Bytes(to.bytes[0] as u64), partials, replicas, worth_a_step);
        let slices = if is_two_shot { replicas as f64 } else { 1.0 };
        let mean_lacking = lacking.sum::<f64>() / kept.len() as f64;
        let moved = most_lacking.max(mean_lacking * changes.unevenness) / slices;
        let mut peers = size_of(changes.group) - 1;
        if changes.is_among_neighbours {
            peers = peers.min((moved / from.most_bytes + 2.0) as usize);
        }
        let mut transfer = self.links.fabric(changes.group).exchange_time(Bytes(moved as u64), peers);
        if is_two_shot {
            let gathered = Bytes((to.most_bytes * (1.0 - 1.0 / slices)) as u64);
            transfer += self.links.fabric(changes.textbook.all_reduce).exchange_time(gathered, replicas - 1);
        }

        if is_in_place {
            return ReshardCost {
                transfer,
                kernels: packing_time(&layouts.devices[0], moved),
                is_in_place,
                ..ReshardCost::default()
            };
        }

        // A dimension that is cut anew from or into very many runs is gathered element by element, at both ends.
        let mut dims = from.dims.iter().zip(&to.dims).map(|(&before, &after)| (&layouts[before], &layouts[after]));
        let recuts_fragments = dims.any(|(before, after)| {
            !std::ptr::eq(before, after)
                && before.is_cut
                && after.is_cut
                && (before.is_fragmented || after.is_fragmented)
        });
        let received = to.most_bytes * partials as f64 / slices;
        let mut kernels = Seconds(0.0);
        if changes.packs {
            kernels += from.packing_time;
        }
        if changes.unpacks || changes.is_among_neighbours {
            kernels += packing_time(&layouts.devices[0], received);
        }
        if partials > 1 {
            kernels += packing_time(&layouts.devices[0], (received + to.most_bytes / slices) / 2.0);
        }
        if recuts_fragments {
            kernels += from.packing_time + to.packing_time;
        }

        let least_kept = kept.iter().copied().fold(f64::INFINITY, f64::min);
        let most_kept = kept.iter().copied().fold(0.0, f64::max);
        let is_irregular = least_kept < most_kept / 2.0 && self.must_be_regular;
        ReshardCost { transfer, kernels, is_irregular, ..ReshardCost::default() }
    }
}

impl AxisChanges {
    fn of(layouts: &LayoutTable, from: &ShardedType, to: &ShardedType) -> Self {
        let mut changes =
            Self { sliced_share: 1.0, unevenness: 1.0, is_even: true, is_among_neighbours: true, ..Self::default() };
        for (number, (before, after)) in from.axes.iter().zip(&to.axes).enumerate() {
            if before.placement == after.placement {
                continue;
            }
            let source = &layouts.placements[before.placement];
            let target = &layouts.placements[after.placement];
            let collective_axes = match (&source.placement, target.is_split()) {
                (Placement::Replicated, _) => {
                    changes.sliced_share *= target.fraction;
                    continue;
                }
                (Placement::Partial(_), true) => &mut changes.textbook.reduce_scatter,
                (Placement::Partial(_), false) => &mut changes.textbook.all_reduce,
                (Placement::Split { .. }, true) => &mut changes.textbook.all_to_all,
                (Placement::Split { .. }, false) => &mut changes.textbook.all_gather,
            };
            collective_axes.insert(AxisId::new(number));
            changes.group.insert(AxisId::new(number));
            changes.packs |= after.is_scattered;
            changes.unpacks |= before.is_scattered;
            changes.unevenness *= before.unevenness;
            changes.is_even &= source.is_partition()
                && target.is_partition()
                && before.unevenness.max(after.unevenness) <= MAX_UNEVENNESS;
            changes.is_among_neighbours &= source.split().is_some_and(|(dim, _)| target.splits(dim));
        }
        changes
    }
}

/// Whether some dimension that the axes of `group` split is split anew. Much of it then stays where it is.
fn recuts_a_dimension(layouts: &LayoutTable, from: &ShardedType, to: &ShardedType, group: AxisSet) -> bool {
    let split_before = group.iter().filter_map(|axis| layouts.placements[from.axes[axis.index()].placement].split());
    let changed = || from.axes.iter().zip(&to.axes).filter(|(before, after)| before.placement != after.placement);
    split_before
        .map(|(dim, _)| dim)
        .any(|dim| changed().any(|(_, after)| layouts.placements[after.placement].splits(dim)))
}
