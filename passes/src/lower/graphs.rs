//! The graphs that the devices of a partitioned module run: one for each entry or, with turns or stages, for each segment.

use crate::arrange::arrange;
use crate::communicate::{Communicated, LocalEntry, Tactics, communicate};
use crate::compress::compress;
use crate::fuse::{Work, fuse};
use crate::numbering::Numbering;
use crate::pipeline::segments::{Segmented, has_segments, segmented};
use std::borrow::Cow;
use std::collections::BTreeMap;
use tg_ir::ids::StorageId;
use tg_ir::kernel::PrepackedLayout;
use tg_ir::layout::Mesh;
use tg_ir::module::Module;
use tg_ir::plan::{Holders, Rank};
use tg_ir::units::Bytes;
use tg_topology::{Processor, Topology};

pub struct DeviceGraphs<'a> {
    pub(super) source: Cow<'a, Module>,
    pub(super) segmented: Option<Segmented>,
    pub(super) communicated: Communicated,
}

pub struct DeviceGraph<'a> {
    /// The entry of the source that it is, or is a segment of.
    pub entry: usize,
    /// Its number among the entries of [`DeviceGraphs::module`].
    pub number: usize,
    pub local: &'a LocalEntry,
}

impl<'a> DeviceGraphs<'a> {
    pub fn new(module: &'a Module, topology: &Topology, tactics: Tactics) -> Self {
        let source = tactics.compression.map_or(Cow::Borrowed(module), |method| Cow::Owned(compress(module, method)));
        let segmented = has_segments(&source).then(|| segmented(&source));
        let communicated = communicate(segmented.as_ref().map_or(&source, |whole| &whole.module), topology, tactics);
        Self { source, segmented, communicated }
    }

    /// The module whose entries and stored tensors the graphs refer to.
    pub fn module(&self) -> &Module {
        self.segmented.as_ref().map_or(&self.source, |whole| &whole.module)
    }

    pub(super) fn mesh(&self) -> &Mesh {
        self.source.placed_mesh().expect("the module is partitioned")
    }

    /// Each rank's program and table, and the first rank of each program.
    pub fn members(&self) -> (Vec<Rank>, Vec<usize>) {
        let (mut numbering, mut firsts) = (Numbering::new(), Vec::new());
        let member = |(rank, member): (usize, &Rank)| {
            let (program, is_new) = numbering.number((member.program, self.mesh().stage(rank)));
            firsts.extend(is_new.then_some(rank));
            Rank { program, table: member.table.clone() }
        };
        (self.communicated.members.iter().enumerate().map(member).collect(), firsts)
    }

    pub fn of(&self, rank: usize) -> impl Iterator<Item = DeviceGraph<'_>> {
        let (all, stage) =
            (&self.communicated.programs[self.communicated.members[rank].program], self.mesh().stage(rank));
        all.iter().enumerate().filter_map(move |(number, local)| match &self.segmented {
            None => Some(DeviceGraph { entry: number, number, local }),
            Some(whole) => {
                let (entry, site) = whole.segments[number];
                (site.device == stage).then_some(DeviceGraph { entry, number, local })
            }
        })
    }

    /// The work of each of a rank's graphs, and the stored tensors that it wants in panels.
    pub fn works(&self, rank: usize, processor: &Processor) -> (Vec<Work>, BTreeMap<StorageId, PrepackedLayout>) {
        let mut works: Vec<Work> = self.of(rank).map(|graph| fuse(graph.local, processor)).collect();
        let panels = arrange(&mut works, self.source.storage.len(), processor);
        (works, panels)
    }

    /// Some coordinates on the pipeline axis. What none of them needs, the first holds.
    pub(super) fn holders(&self, stages: impl IntoIterator<Item = usize>) -> Holders {
        match stages.into_iter().collect::<Vec<_>>() {
            stages if stages.len().max(1) == self.mesh().stages() => Holders::All,
            stages if stages.is_empty() => Holders::Stages(vec![0]),
            stages => Holders::Stages(stages),
        }
    }

    pub(super) fn holders_of(&self, storage: usize) -> Holders {
        self.segmented.as_ref().map_or(Holders::All, |whole| self.holders(whole.holders[storage].iter().copied()))
    }

    /// The size of the shard that `rank` has of a stored tensor or a slot, or would have.
    pub(super) fn bytes(&self, storage: StorageId, rank: usize) -> Bytes {
        let stored = &self.module().storage[storage.index()];
        let shard = stored.layout.as_ref().map(|layout| layout.shard(&stored.ty.shape, self.mesh(), rank));
        Bytes(shard.map_or(0, |shard| shard.elements()) * stored.ty.dtype.size())
    }
}
