//! Selects the algorithm of one step of a reshard, by the cost model.
//!
//! From the plainest to the most intricate, the candidates are a call of the library, a direct exchange, and the
//! algorithms in which ranks relay data for each other. A more intricate one must be predicted to win by a margin.

use super::algorithms::{AlgorithmChoice, CollectiveSchedule, RankHierarchy, has_single_reducer};
use super::reshard::{GroupShards, ReshardStep, library_can_reduce};
use crate::cost::{Fabric, MAX_LISTED_PEERS, MAX_TIME_RATIO, RoundCostModel};
use rustc_hash::FxHashMap;
use std::rc::Rc;
use tg_ir::ids::AxisId;
use tg_ir::layout::Mesh;
use tg_ir::plan::{CollectiveAlgorithm, LibraryOp};
use tg_ir::types::TensorType;
use tg_ir::units::{Bytes, Seconds};
use tg_topology::{Processor, Topology};

/// Each rank of a group that relays has a program of its own, so only in groups this small is that done unasked.
const MAX_RELAYING_GROUP: usize = 16;
/// Padding may multiply what a library call moves by this, or bring it to [`HARMLESS_PADDED_BYTES`].
const MAX_PADDING_FACTOR: u64 = 2;
const HARMLESS_PADDED_BYTES: Bytes = Bytes(1 << 20);
/// The numbers of chunks that are tried for pipelining a block down a tree.
const CHUNK_COUNTS: [usize; 5] = [1, 2, 4, 8, 16];
/// Of those that tie, the first is taken.
const RELAYING_ALGORITHMS: [CollectiveAlgorithm; 5] = [
    CollectiveAlgorithm::Hierarchical,
    CollectiveAlgorithm::Butterfly,
    CollectiveAlgorithm::Ring,
    CollectiveAlgorithm::DoubleBinaryTree,
    CollectiveAlgorithm::Tree,
];

#[derive(Clone, Copy)]
struct TimedAlgorithm {
    choice: AlgorithmChoice,
    time: Seconds,
}

/// The winner for a step, and why, for the log.
struct SelectedAlgorithm {
    winner: TimedAlgorithm,
    reason: &'static str,
}

/// How well the library suits a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum LibrarySupport {
    /// No call does it, or only with too much padding.
    Impossible,
    /// It would need padding or a reduction kernel, or the devices have no library.
    OnlyIfForced,
    /// It competes on time.
    Candidate,
    /// There are too many ranks for anything else.
    Preferred,
}

/// The algorithms of a step whose times have closed forms, and what limits the rest.
struct AlgorithmCandidates {
    direct: TimedAlgorithm,
    library: TimedAlgorithm,
    library_support: LibrarySupport,
    has_even_shards: bool,
    may_relay: bool,
}

pub struct AlgorithmSelector<'a> {
    topology: &'a Topology,
    mesh: &'a Mesh,
    /// Used wherever it applies.
    forced: Option<CollectiveAlgorithm>,
    is_on_gpus: bool,
    fabrics: FxHashMap<Vec<AxisId>, Rc<Fabric>>,
}

/// Whether all devices are GPUs, which have a library of collectives and a second stream.
pub fn is_on_gpus(topology: &Topology) -> bool {
    let mut devices = topology.machine_types().flat_map(|(machine, _)| machine.devices());
    devices.all(|device| matches!(device.processor, Processor::Cuda { .. }))
}

impl<'a> AlgorithmSelector<'a> {
    pub fn new(topology: &'a Topology, mesh: &'a Mesh, forced: Option<CollectiveAlgorithm>) -> Self {
        Self { topology, mesh, forced, is_on_gpus: is_on_gpus(topology), fabrics: FxHashMap::default() }
    }

    /// The links of the groups along `axes`.
    pub fn fabric(&mut self, axes: &[AxisId]) -> Rc<Fabric> {
        let cached = self.fabrics.entry(axes.into());
        Rc::clone(cached.or_insert_with(|| Rc::new(Fabric::along(self.topology, self.mesh, axes))))
    }

    /// Sets the algorithm of a step of a reshard of `ty`, and gives its predicted time.
    pub fn select(&mut self, step: &mut ReshardStep, ty: &TensorType) -> Seconds {
        let group_size = self.mesh.group_size(&step.axes);
        if group_size == 1 || step.is_local() {
            return Seconds(0.0);
        }
        let fabric = self.fabric(&step.axes);
        step.bytes_worth_a_step = fabric.bytes_worth_a_step();
        let Some(collective) = step.collective else {
            tracing::debug!(%ty, "direct: no textbook collective takes overlapping shards");
            let result_bytes = Bytes(step.to.shard(&ty.shape, self.mesh, 0).elements() * ty.dtype.size());
            return fabric.exchange_time(result_bytes, group_size - 1);
        };

        let shards = GroupShards::new(step, collective, &ty.shape, self.mesh, 0);
        let candidates = self.candidates(step, &shards, ty, &fabric);
        let SelectedAlgorithm { winner, reason } = match self.forced {
            Some(CollectiveAlgorithm::Direct) => SelectedAlgorithm { winner: candidates.direct, reason: "forced" },
            Some(CollectiveAlgorithm::Library) if candidates.library_support != LibrarySupport::Impossible => {
                SelectedAlgorithm { winner: candidates.library, reason: "forced" }
            }
            Some(algorithm) if algorithm != CollectiveAlgorithm::Library && group_size <= MAX_LISTED_PEERS => {
                let winner = self.schedule_timer(step, &shards, ty).fastest(&[algorithm]);
                SelectedAlgorithm { winner, reason: "forced" }
            }
            _ => self.select_by_time(step, &shards, ty, &candidates),
        };
        tracing::debug!(
            %collective,
            %ty,
            axes = self.mesh.names(&step.axes),
            chunks = winner.choice.chunks,
            time = %winner.time,
            direct_time = %candidates.direct.time,
            library_time = %candidates.library.time,
            library = ?candidates.library_support,
            "{}: {reason}",
            winner.choice.algorithm,
        );
        step.choice = winner.choice;
        winner.time
    }

    fn candidates(
        &self,
        step: &ReshardStep,
        shards: &GroupShards,
        ty: &TensorType,
        fabric: &Fabric,
    ) -> AlgorithmCandidates {
        let collective = shards.collective;
        let group_size = self.mesh.group_size(&step.axes);
        let bytes = Bytes(shards.largest_shard() * ty.dtype.size());
        let [bytes_read, bytes_written] = collective.extents(ty.dtype, shards.padded_block_length(), group_size);
        let padded_bytes = bytes_read.max(bytes_written);
        let has_even_shards = shards.are_even();
        // Most of the data then stays where it is, which only a direct exchange makes use of.
        let is_within_a_dimension = step.reshards_within_a_dimension();

        let has_too_much_padding = padded_bytes > (bytes * MAX_PADDING_FACTOR).max(HARMLESS_PADDED_BYTES);
        let needs_kernel = collective.reduces() && !library_can_reduce(step.from.partial_reduction(), ty.dtype);
        let is_plain_call = has_even_shards && !needs_kernel;
        let is_large =
            self.mesh.devices.len() > MAX_LISTED_PEERS || (group_size > MAX_RELAYING_GROUP && !is_plain_call);
        let library_support = if is_within_a_dimension || has_too_much_padding {
            LibrarySupport::Impossible
        } else if self.is_on_gpus && is_large {
            LibrarySupport::Preferred
        } else if self.is_on_gpus && is_plain_call {
            LibrarySupport::Candidate
        } else {
            LibrarySupport::OnlyIfForced
        };
        let library_time = fabric.library_choice(collective, padded_bytes).time;

        let direct_time = fabric.direct_collective_time(collective, bytes);

        // A group of two has nobody to relay.
        let may_relay = (3..=MAX_RELAYING_GROUP).contains(&group_size)
            && library_support != LibrarySupport::Preferred
            && !fabric.is_one_shot(collective, bytes)
            && !is_within_a_dimension;
        AlgorithmCandidates {
            direct: TimedAlgorithm { choice: AlgorithmChoice::DIRECT, time: direct_time },
            library: TimedAlgorithm { choice: AlgorithmChoice::LIBRARY, time: library_time },
            library_support,
            has_even_shards,
            may_relay,
        }
    }

    fn select_by_time(
        &self,
        step: &mut ReshardStep,
        shards: &GroupShards,
        ty: &TensorType,
        candidates: &AlgorithmCandidates,
    ) -> SelectedAlgorithm {
        if !candidates.may_relay {
            return candidates.library_or(candidates.direct);
        }
        let timer = self.schedule_timer(step, shards, ty);
        // A direct exchange that is uneven, such as a broadcast, is slower than the formula for even ones says.
        let direct_by_rounds = timer.fastest(&[CollectiveAlgorithm::Direct]);
        let direct = if candidates.has_even_shards { candidates.direct } else { direct_by_rounds };
        let plain = candidates.library_or(direct);

        // A relay is timed round by round, so it must also beat the direct exchange as that measure has it.
        let relay = timer.fastest(&RELAYING_ALGORITHMS);
        let time_to_beat = Seconds(direct_by_rounds.time.0.min(plain.winner.time.0));
        if relay.time < time_to_beat * MAX_TIME_RATIO {
            SelectedAlgorithm { winner: relay, reason: "relaying beats the plainer algorithms by the margin" }
        } else {
            plain
        }
    }

    /// Also gives the step the hierarchy that its schedules are timed with.
    fn schedule_timer(&self, step: &mut ReshardStep, shards: &GroupShards, ty: &TensorType) -> ScheduleTimer<'a> {
        let group = self.mesh.group(0, &step.axes);
        let devices = group.iter().map(|&rank| self.mesh.devices[rank]);
        let machines: Vec<usize> = devices.map(|device| self.topology.locate(device).machine).collect();
        step.hierarchy = RankHierarchy::by_machine(&machines);
        ScheduleTimer {
            collective: shards.collective,
            hierarchy: step.hierarchy.clone(),
            block_lengths: shards.block_lengths(),
            element_bytes: ty.dtype.size(),
            round_cost: RoundCostModel::new(self.topology, self.mesh, &step.axes),
        }
    }
}

impl AlgorithmCandidates {
    /// The library, unless it does not suit or `direct` beats it by the margin.
    fn library_or(&self, direct: TimedAlgorithm) -> SelectedAlgorithm {
        match self.library_support {
            LibrarySupport::Preferred => {
                SelectedAlgorithm { winner: self.library, reason: "there are too many ranks to list every peer" }
            }
            LibrarySupport::Candidate if direct.time > self.library.time * MAX_TIME_RATIO => {
                SelectedAlgorithm { winner: self.library, reason: "nothing beats the library by the margin" }
            }
            LibrarySupport::Candidate => {
                SelectedAlgorithm { winner: direct, reason: "it beats the library by the margin" }
            }
            LibrarySupport::OnlyIfForced | LibrarySupport::Impossible => {
                SelectedAlgorithm { winner: direct, reason: "the library does not suit" }
            }
        }
    }
}

/// Times the schedules of one collective round by round, over the links that they really cross.
struct ScheduleTimer<'a> {
    collective: LibraryOp,
    hierarchy: RankHierarchy,
    block_lengths: Vec<u64>,
    element_bytes: u64,
    round_cost: RoundCostModel<'a>,
}

impl ScheduleTimer<'_> {
    /// The best of some algorithms, in its best number of chunks.
    fn fastest(&self, algorithms: &[CollectiveAlgorithm]) -> TimedAlgorithm {
        let mut timed = Vec::new();
        for &algorithm in algorithms {
            let chunk_counts = if self.has_one_root(algorithm) { &CHUNK_COUNTS[..] } else { &[1] };
            for &chunks in chunk_counts {
                let choice = AlgorithmChoice { algorithm, chunks };
                let time = self.time(choice);
                tracing::trace!(%algorithm, chunks, %time, "timed a collective schedule");
                timed.push(TimedAlgorithm { choice, time });
            }
        }
        timed.into_iter().min_by(|a, b| a.time.0.total_cmp(&b.time.0)).expect("there is an algorithm to choose")
    }

    /// Whether all data is relayed from or to one rank. Only then do links stand idle that pipelining could use.
    fn has_one_root(&self, algorithm: CollectiveAlgorithm) -> bool {
        if self.collective == LibraryOp::AllReduce {
            return has_single_reducer(algorithm);
        }
        let nonempty_blocks = self.block_lengths.iter().filter(|&&length| length > 0);
        algorithm != CollectiveAlgorithm::Direct && nonempty_blocks.count() == 1
    }

    fn time(&self, choice: AlgorithmChoice) -> Seconds {
        let schedule = CollectiveSchedule::new(self.collective, choice, &self.hierarchy, &self.block_lengths);
        let mut time = Seconds(0.0);
        for round in &schedule.rounds {
            let messages = round.messages().map(|message| {
                let bytes = Bytes(schedule.message_elements(&message) * self.element_bytes);
                (message.sender, message.receiver, bytes)
            });
            // What is relayed is copied into position, and what is reduced passes through a kernel.
            let kernels = u32::from(round.reduces) + u32::from(choice.algorithm != CollectiveAlgorithm::Direct);
            time += self.round_cost.time(messages, kernels);
        }
        time
    }
}
