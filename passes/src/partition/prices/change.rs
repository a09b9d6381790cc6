//! The time to change a tensor from one layout to another. It mirrors what the communicate pass will do.

use super::{DimId, LayoutId, Prices};
use crate::communicate::{AxisReshard, is_two_shot_reduction};
use crate::cost::Fabric;
use rustc_hash::FxHashMap;
use tg_ir::ids::AxisId;
use tg_ir::layout::Placement;
use tg_ir::units::{Bytes, Seconds};
use tg_topology::Processor;

/// The nominal cost of a change of layout that moves nothing between devices, which keeps needless ones out.
const LOCAL_CHANGE: Seconds = Seconds(20e-9);

/// How many times dearer a change is that should be made only where nothing else will do.
const BARRED: f64 = 1e6;

/// How many times dearer the packing is where one dimension is cut anew from or into very many runs. It keeps the search
/// to an equal change on the other side of a reshape, which is much quicker to compile.
const INTRICATE: f64 = 4.0;

/// Where some devices keep much more of their shards than others do, each has peers, and so a program, of its own. On more
/// devices than this such a change is made so many times dearer, which keeps the plan small.
const MOST_IRREGULAR: usize = 64;
const IRREGULAR: f64 = 100.0;

/// Some axes of a mesh, as bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct AxisSet(u64);

impl AxisSet {
    pub fn insert(&mut self, axis: AxisId) {
        self.0 |= 1 << axis.0;
    }
}

/// What has been worked out so far.
#[derive(Default)]
pub(super) struct Changes {
    /// From each layout to each of its siblings; NaN where it is not yet known.
    times: Vec<Vec<f64>>,
    /// For each sample, how many positions it has of both dimensions.
    overlaps: FxHashMap<(DimId, DimId), Vec<f64>>,
    fabrics: FxHashMap<AxisSet, Fabric>,
    /// For each sample, the bytes that stay where they are in the change that is being priced.
    kept: Vec<f64>,
}

impl Prices<'_> {
    /// The time of a step in which each device sends `bytes` in all, to `peers` of its group along `axes`.
    pub fn exchange(&mut self, axes: AxisSet, bytes: f64, peers: usize) -> Seconds {
        let fabric = self.changes.fabrics.entry(axes).or_insert_with(|| {
            let axes: Vec<AxisId> = self.mesh.axis_ids().filter(|axis| axes.0 >> axis.0 & 1 == 1).collect();
            let devices = |ranks: Vec<usize>| ranks.into_iter().map(|rank| self.mesh.devices[rank]).collect();
            Fabric::new(self.topology, &self.mesh.groups(&axes).into_iter().map(devices).collect::<Vec<_>>())
        });
        fabric.exchange_time(Bytes(bytes as u64), peers)
    }

    /// The time to change the layout of a value. One that fusion would not have stored must now be, and be read again.
    pub fn change_of(&mut self, is_stored: bool, from: LayoutId, to: LayoutId) -> Seconds {
        let [launch, pass] = self[from].copying;
        self.change(from, to) + if is_stored || from == to { Seconds(0.0) } else { launch + pass }
    }

    pub fn change(&mut self, from: LayoutId, to: LayoutId) -> Seconds {
        let (sibling, times) = (self.layouts[to.0].sibling, &mut self.changes.times);
        if let Some(&time) = times.get(from.0).and_then(|row| row.get(sibling)).filter(|time| !time.is_nan()) {
            return Seconds(time);
        }
        times.resize(self.layouts.len(), vec![]);
        let length = times[from.0].len().max(sibling + 1);
        times[from.0].resize(length, f64::NAN);
        let time = if from == to { Seconds(0.0) } else { self.work_out_change(from, to) };
        self.changes.times[from.0][sibling] = time.0;
        time
    }

    /// The greatest and the mean number of bytes that a sample lacks, of `terms` copies of its shard in `to`.
    fn lacking(&mut self, from: LayoutId, to: LayoutId, terms: f64) -> (f64, f64) {
        let (from, to, dims, Changes { overlaps, kept, .. }) =
            (&self.layouts[from.0], &self.layouts[to.0], &self.dims, &mut self.changes);
        kept.clear();
        kept.resize(from.bytes.len(), from.element);
        for (&a, &b) in from.dims.iter().zip(&to.dims) {
            let common = || dims[a.0].sets.iter().zip(&dims[b.0].sets).map(|(a, b)| a.overlap(b) as f64).collect();
            let lengths = overlaps.entry(if a.0 < b.0 { (a, b) } else { (b, a) }).or_insert_with(common);
            kept.iter_mut().zip(lengths).for_each(|(bytes, length)| *bytes *= *length);
        }
        let lacking = to.bytes.iter().zip(&*kept).map(|(wanted, kept)| wanted * terms - kept);
        lacking.fold((0.0, 0.0), |(most, mean), bytes| (bytes.max(most), mean + bytes / kept.len() as f64))
    }

    fn work_out_change(&mut self, from: LayoutId, to: LayoutId) -> Seconds {
        let (source, target) = (&self[from], &self[to]);
        let (mut group, mut shared) = (AxisSet::default(), AxisSet::default());
        let (mut members, mut terms, mut sharers, mut unevenness) = (1, 1, 1, 1.0);
        let (mut packs, mut unpacks, mut is_among_neighbours) = (false, false, true);
        for (number, (before, after)) in
            source.axes.iter().zip(&target.axes).enumerate().filter(|(_, (a, b))| a.part != b.part)
        {
            let parts = (&source.layout.0[number], &target.layout.0[number]);
            let (role, size) = (AxisReshard::of(parts.0, parts.1), self.mesh.axes[number].size);
            if role.is_all_reduced {
                shared.insert(AxisId::new(number));
                sharers *= size;
            }
            if role.communicates {
                group.insert(AxisId::new(number));
                (members, terms, unevenness) = (
                    members * size,
                    if role.is_reduced { terms * size } else { terms },
                    unevenness * before.unevenness,
                );
                (packs, unpacks) = (packs || after.is_scattered, unpacks || before.is_scattered);
                is_among_neighbours &=
                    matches!(parts, (Placement::Split { dim: a, .. }, Placement::Split { dim: b, .. }) if a == b);
            }
        }
        let pieces =
            if is_two_shot_reduction(Bytes(target.bytes[0] as u64), terms, sharers) { sharers as f64 } else { 1.0 };
        let (held, wanted, [launch, pass]) = (source.most_bytes, target.most_bytes, target.copying);
        // NCCL adds while it sends.
        let is_added_in_flight = unevenness == 1.0 && matches!(self.devices[0].processor, Processor::Cuda { .. });
        let kernels = [
            (packs, source.copying[1]),
            (unpacks || is_among_neighbours, pass * (terms as f64 / pieces)),
            (terms > 1 && !is_added_in_flight, pass * ((terms + 1) as f64 / pieces / 2.0)),
        ];
        let local: Seconds = kernels.into_iter().filter(|kernel| kernel.0).map(|kernel| launch + kernel.1).sum();
        let recuts = |(&a, &b): (&DimId, &DimId)| {
            a != b && (self[a].is_intricate || self[b].is_intricate) && self[a].is_cut && self[b].is_cut
        };
        let local = if source.dims.iter().zip(&target.dims).any(recuts) { (local + launch) * INTRICATE } else { local };
        let (most, mean) = self.lacking(from, to, terms as f64);
        if most == 0.0 || members == 1 {
            return LOCAL_CHANGE;
        }
        // Owners send in proportion to what they hold, and one that holds everything serves everyone.
        let moved = most.max(mean * unevenness) / pieces;
        let peers =
            if is_among_neighbours { (members - 1).min((moved / held.max(1.0) + 2.0) as usize) } else { members - 1 };
        let swap =
            if pieces > 1.0 { self.exchange(shared, wanted * (1.0 - 1.0 / pieces), sharers - 1) } else { Seconds(0.0) };
        let kept = || self.changes.kept.iter().copied();
        let is_irregular = kept().fold(f64::INFINITY, f64::min) < kept().fold(0.0, f64::max) / 2.0;
        let factor = match () {
            () if self.only_reduces && sharers < members => BARRED,
            () if is_irregular && self.mesh.devices.len() > MOST_IRREGULAR => IRREGULAR,
            () => 1.0,
        };
        (self.exchange(group, moved, peers) + swap + local) * factor
    }
}
