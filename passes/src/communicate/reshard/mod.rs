//! A reshard: takes a tensor from one layout to another, by packing, exchanges and local reductions.
//!
//! | Module | Does |
//! | --- | --- |
//! | `axes` | says what each mesh axis does in a reshard, and which collective that amounts to |
//! | `steps` | decomposes a reshard into textbook collectives |
//! | `direct` | lowers any reshard to sends straight from the owners |
//! | `library` | lowers one collective to a call of NCCL |
//! | `rank_steps` | lowers one collective to a rank's steps in a ring, a tree or another schedule |
//!
//! However it is lowered, all replicas of a total end with the same bits.

mod axes;
mod direct;
mod halo;
mod library;
mod rank_steps;
mod steps;

pub use axes::ReshardAxes;
pub use halo::is_most_of;
pub use library::library_can_reduce;
pub use steps::{GroupShards, ReshardStep, decompose};

use super::algorithms::CollectiveSchedule;
use super::fragment::FragmentBuilder;
use super::strided_copy::{self, StridedCopy};
use tg_ir::ids::ValueId;
use tg_ir::plan::CollectiveAlgorithm;

impl FragmentBuilder<'_> {
    /// This rank's shard of a tensor of `shape` after the steps, given its shard before them.
    pub fn reshard_in_steps(&mut self, mut value: ValueId, shape: &[u64], steps: &[ReshardStep]) -> ValueId {
        for step in steps {
            value = match step.collective {
                Some(collective) if step.choice.algorithm != CollectiveAlgorithm::Direct => {
                    let shards = GroupShards::new(step, collective, shape, self.mesh, self.rank);
                    self.textbook_collective(value, step, &shards)
                }
                _ => self.reshard_in_few_steps(value, shape, &step.from, &step.to, step.bytes_worth_a_step),
            };
        }
        value
    }

    /// A textbook collective works on blocks that lie end to end in a vector, so it is wrapped in a pack and an unpack.
    fn textbook_collective(&mut self, value: ValueId, step: &ReshardStep, shards: &GroupShards) -> ValueId {
        let group_rank = self.group_rank(&step.axes);
        let collective = shards.collective;
        let reduction = step.from.partial_reduction().filter(|_| collective.reduces());
        // NCCL takes only blocks of one length.
        let is_library = step.choice.algorithm == CollectiveAlgorithm::Library;
        let padded_length = is_library.then(|| shards.padded_block_length());

        let packed = self.pack_blocks(value, shards, group_rank, padded_length);
        let received = match padded_length {
            // The whole group holds nothing.
            Some(0) => packed,
            Some(length) => self.library_collective(packed, &step.axes, collective, reduction, length),
            None => {
                let block_lengths = shards.block_lengths();
                let schedule = CollectiveSchedule::new(collective, step.choice, &step.hierarchy, &block_lengths);
                self.follow_schedule(packed, &step.axes, reduction, &schedule)
            }
        };
        self.unpack_blocks(received, shards, group_rank, padded_length)
    }

    fn pack_blocks(
        &mut self,
        value: ValueId,
        shards: &GroupShards,
        group_rank: usize,
        padded_length: Option<u64>,
    ) -> ValueId {
        let held = shards.held_by(group_rank);
        let mut copies = Vec::new();
        let mut offset = 0;
        for receiver in 0..shards.wanted.len() {
            let block = shards.block(group_rank, receiver);
            let elements = block.elements();
            let length = padded_length.unwrap_or(elements);
            copies.extend(strided_copy::pack(&block, held, offset));
            // Any element will do as padding, since nobody reads what becomes of it.
            if length > elements && held.elements() > 0 {
                copies.push(StridedCopy::filler(offset + elements, length - elements));
            }
            offset += length;
        }
        self.rearrange(&[value], strided_copy::coalesce(copies), vec![offset])
    }

    fn unpack_blocks(
        &mut self,
        received: ValueId,
        shards: &GroupShards,
        group_rank: usize,
        padded_length: Option<u64>,
    ) -> ValueId {
        let wanted = shards.wanted_by(group_rank);
        let mut copies = Vec::new();
        let mut offset = 0;
        for sender in 0..shards.held.len() {
            let block = shards.block(sender, group_rank);
            copies.extend(strided_copy::unpack(&block, 0, offset, wanted, 0));
            offset += padded_length.unwrap_or(block.elements());
        }
        self.rearrange(&[received], strided_copy::coalesce(copies), wanted.shape())
    }
}
