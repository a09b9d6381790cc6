//! Lowers a verified plan's instructions to commands.

use super::builder::{CommandBuilder, PeerArenaRange};
use super::fallback::{emulate_library_call, fallback_scratch};
use super::{CollectiveLibrary, CommandKind, CommandLists, DeviceCommand, PeerTransfer, RankExchange, TransferEnd};
use std::collections::{HashMap, VecDeque};
use tg_ir::plan::{ArenaAddress, InstructionKind, LibraryCall, Plan, RaggedRows, Transfer};

/// The commands of the `local_ranks`.
pub fn lower_plan(plan: &Plan, library: CollectiveLibrary, local_ranks: &[usize]) -> CommandLists {
    let mut lists = CommandLists::new();
    for entry in 0..plan.entries.len() {
        let mut ranks: Vec<Vec<DeviceCommand>> = plan.ranks.iter().map(|_| vec![]).collect();
        for &rank in local_ranks {
            ranks[rank] = lower_procedure(plan, entry, rank, library);
        }
        match_transfers(&mut ranks);
        lists.push(ranks);
    }
    lists
}

fn lower_procedure(plan: &Plan, entry: usize, rank: usize, library: CollectiveLibrary) -> Vec<DeviceCommand> {
    let scratch = fallback_scratch(plan, rank, library);
    let mut commands = Vec::new();
    // The number of the latest loop's command, and that of the last instruction of its body.
    let mut open_loop = None;
    for (index, instruction) in plan.program(rank).procedures[entry].unrolled(None, |_| true).iter().enumerate() {
        let mut builder = CommandBuilder {
            plan,
            rank,
            stream: instruction.stream,
            position: instruction.position,
            commands: &mut commands,
        };
        let resolve = |address: &ArenaAddress| address.resolve(&plan.ranks[rank].table, instruction.bases);
        match &*instruction.kind {
            InstructionKind::Launch { kernel, buffers } => {
                builder.push(CommandKind::Launch { kernel: *kernel, buffers: buffers.iter().map(resolve).collect() });
            }
            InstructionKind::Copy { from, to, bytes } => {
                builder.push(CommandKind::Copy { from: resolve(from), to: resolve(to), bytes: bytes.0 });
            }
            InstructionKind::Exchange(exchange) => {
                let peer_range = |transfer: &Transfer| PeerArenaRange {
                    peer: transfer.peer.group_rank(&plan.mesh, rank, &exchange.axes),
                    offset: resolve(&transfer.address),
                    bytes: transfer.bytes.0,
                };
                let sends = exchange.sends.iter().map(peer_range).collect();
                let receives = exchange.receives.iter().map(peer_range).collect();
                builder.exchange(&exchange.axes, sends, receives);
            }
            InstructionKind::Library(call) => {
                let from = ArenaAddress::at(resolve(&call.from));
                let to = ArenaAddress::at(resolve(&call.to));
                let call = LibraryCall { from, to, ..call.clone() };
                match library {
                    _ if let Some(rows) = call.ragged => {
                        let counts = ArenaAddress::at(resolve(&rows.counts));
                        builder.ragged_all_to_all(&call, &RaggedRows { counts, ..rows });
                    }
                    CollectiveLibrary::Present => builder.push(CommandKind::Library(call)),
                    CollectiveLibrary::Absent => emulate_library_call(&mut builder, &call, &scratch),
                }
            }
            InstructionKind::Record(event) => builder.push(CommandKind::Record(*event)),
            InstructionKind::Wait(event) => builder.push(CommandKind::Wait(*event)),
            InstructionKind::Call { .. } => unreachable!("every routine is inlined"),
            &InstructionKind::While { ref condition, length, most_rounds } => {
                open_loop = Some((builder.commands.len(), index + length));
                builder.push(CommandKind::While { condition: resolve(condition), length: 0, most_rounds });
            }
        }
        // An instruction may become any number of commands.
        if let Some((start, _)) = open_loop.take_if(|&mut (_, last)| last == index)
            && let [DeviceCommand { kind: CommandKind::While { length, .. }, .. }, body @ ..] = &mut commands[start..]
        {
            *length = body.len();
        }
    }
    commands
}

/// For each sender and receiver, one end of each of their transfers, in order.
#[derive(Default)]
struct UnmatchedEnds(HashMap<(usize, usize), VecDeque<TransferEnd>>);

impl UnmatchedEnds {
    fn push(&mut self, transfer: &PeerTransfer, end: TransferEnd) {
        self.0.entry((transfer.from.rank, transfer.to.rank)).or_default().push_back(end);
    }

    /// There is none if the other end is in another process.
    fn pop(&mut self, transfer: &PeerTransfer) -> Option<TransferEnd> {
        self.0.get_mut(&(transfer.from.rank, transfer.to.rank))?.pop_front()
    }
}

/// Fills in the far end of each transfer. Transfers between two devices match in order.
fn match_transfers(ranks: &mut [Vec<DeviceCommand>]) {
    let mut senders = UnmatchedEnds::default();
    let mut receivers = UnmatchedEnds::default();
    for exchange in exchanges_mut(ranks) {
        for send in &exchange.sends {
            senders.push(send, send.from);
        }
        for receive in &exchange.receives {
            receivers.push(receive, receive.to);
        }
    }
    for exchange in exchanges_mut(ranks) {
        for send in &mut exchange.sends {
            send.to = receivers.pop(send).unwrap_or(send.to);
        }
        for receive in &mut exchange.receives {
            receive.from = senders.pop(receive).unwrap_or(receive.from);
        }
    }
}

fn exchanges_mut(ranks: &mut [Vec<DeviceCommand>]) -> impl Iterator<Item = &mut RankExchange> {
    ranks.iter_mut().flatten().filter_map(|command| match &mut command.kind {
        CommandKind::Exchange(exchange) => Some(exchange),
        _ => None,
    })
}
