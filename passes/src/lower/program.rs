//! Makes the program of one device.
//!
//! An arena holds the table, the stored tensors, the space that calls share and the threads' scratch, in that order.

use super::DeviceGraphs;
use super::link::Link;
use super::routine::{Addresses, Kernels, Routine};
use crate::fuse::Region;
use tg_ir::ids::{KernelId, StorageId};
use tg_ir::plan::{ALIGNMENT, ArenaAddress, Collective, Launch, Procedure, Program, ProgramTarget};
use tg_ir::types::DType;
use tg_ir::units::Bytes;
use tg_topology::{Device, Processor};

pub struct Linker<'a> {
    graphs: &'a DeviceGraphs<'a>,
    /// One for each entry, if the module has segments.
    links: Vec<Link<'a>>,
    pub collectives: Vec<Collective>,
    pub kernels: Kernels,
}

/// The device that a procedure is for.
pub struct Host<'a> {
    pub rank: usize,
    pub device: &'a Device,
    /// The offset of each stored tensor, and that of the space that calls share.
    pub storage: &'a [u64],
    pub shared: u64,
}

impl<'a> Linker<'a> {
    pub fn new(graphs: &'a DeviceGraphs<'a>) -> Self {
        let (mut collectives, mut links) = (graphs.communicated.collectives.clone(), Vec::new());
        if let Some(whole) = &graphs.segmented {
            collectives.iter_mut().for_each(|each| each.entry = whole.segments[each.entry].0);
            links.extend(
                (0..graphs.source.entries.len()).map(|entry| Link::new(graphs, whole, entry, &mut collectives)),
            );
        }
        Self { graphs, links, collectives, kernels: Kernels::new() }
    }

    pub fn program(&mut self, rank: usize, device: &Device, slots: usize) -> Program {
        let (graphs, mut end) = (self.graphs, (slots as u64 * DType::I64.size()).next_multiple_of(ALIGNMENT));
        let (works, panels) = graphs.works(rank, &device.processor);
        let mut routines: Vec<Vec<(usize, Routine)>> = graphs.source.entries.iter().map(|_| vec![]).collect();
        graphs
            .of(rank)
            .zip(works)
            .for_each(|(graph, work)| routines[graph.entry].push((graph.number, Routine::new(work))));
        let place = |number: usize| {
            let (start, is_held) = (end, graphs.holders_of(number).include(graphs.mesh(), rank));
            let bytes = match panels.get(&StorageId::new(number)) {
                Some(panels) => panels.padded_elements() * graphs.source.storage[number].ty.dtype.size(),
                None if is_held => graphs.bytes(StorageId::new(number), rank).0,
                None => 0,
            };
            end = end.saturating_add(bytes.next_multiple_of(ALIGNMENT));
            start
        };
        let storage: Vec<u64> = (0..graphs.source.storage.len()).map(place).collect();
        let host = Host { rank, device, storage: &storage, shared: end };
        let (procedures, sizes): (Vec<Procedure>, Vec<Bytes>) = match graphs.segmented {
            Some(_) => self
                .links
                .iter()
                .zip(&routines)
                .map(|(link, own)| link.procedure(&host, own, &mut self.kernels))
                .unzip(),
            None => routines.iter().map(|own| self.procedure(&own[0].1, &host)).unzip(),
        };
        end = end.saturating_add(sizes.into_iter().max().unwrap_or_default().0);
        let target = match device.processor {
            Processor::Cuda { capability, .. } => ProgramTarget::Cuda { capability },
            Processor::Cpu { threads, .. } => {
                let counted = procedures.iter().flat_map(Procedure::counted);
                let scratch_of = |kernel: KernelId| match self.kernels.all[kernel.index()].launch {
                    Launch::Cpu { scratch_bytes, .. } => scratch_bytes.0.next_multiple_of(ALIGNMENT),
                    Launch::Cuda { .. } => 0,
                };
                let most = counted.filter_map(|(each, _)| each.kind.kernel()).map(scratch_of).max().unwrap_or(0);
                let target = ProgramTarget::Cpu { threads, scratch: end, scratch_bytes: Bytes(most) };
                end = end.saturating_add(most * u64::from(threads));
                target
            }
        };
        // The plan numbers only the tensors that are used.
        let used: Vec<usize> =
            (0..storage.len()).filter(|&number| graphs.source.storage[number].layout.is_some()).collect();
        let renumber = |(id, own): (StorageId, _)| (StorageId::new(used.partition_point(|&it| it < id.index())), own);
        let (storage, panels) =
            (used.iter().map(|&number| storage[number]).collect(), panels.into_iter().map(renumber).collect());
        Program { target, arena: Bytes(end), table: 0, storage, prepacked: panels, procedures }
    }

    /// That of an entry without segments, and the shared space that it takes.
    fn procedure(&mut self, routine: &Routine, host: &Host<'_>) -> (Procedure, Bytes) {
        let addresses =
            Addresses { own: host.shared, stored: &|stored| ArenaAddress::at(host.storage[stored.index()]) };
        let [inputs, outputs] = [&routine.work.inputs, &routine.work.outputs].map(|buffers| {
            buffers.iter().map(|&buffer| routine.place(&Region::whole(buffer), &addresses).offset).collect()
        });
        let instructions = routine.instructions(&addresses, self.graphs.mesh(), host.device, &mut self.kernels);
        (Procedure { inputs, outputs, instructions, ..Procedure::default() }, routine.allocation.size)
    }
}
