//! Groups. What a thread asks for takes effect when its outermost group ends; a call outside any is a group of one.

use std::cell::RefCell;

use super::Code;
use crate::failure::{DriverResult, Rule};
use crate::handles::Handle;
use crate::state::command::StreamCommand;
use crate::state::nccl::call::NcclCall;
use crate::state::nccl::communicator::Communicator;
use crate::state::nccl::connection::NcclConnection;
use crate::state::stream::Stream;
use crate::system::{Locked, enter};

/// Something that blocks the host until other ranks have done it too.
#[derive(Debug, Clone, Copy)]
pub enum Rendezvous {
    Creation,
    /// A communicator's first split is number 0.
    Split(usize),
    Connection(NcclConnection),
}

impl Rendezvous {
    fn is_complete(self, communicator: &Communicator) -> bool {
        match self {
            Rendezvous::Creation => !communicator.devices.contains(&None),
            Rendezvous::Split(index) => communicator.has_split(index),
            Rendezvous::Connection(connection) => {
                let ranks_needed = match connection {
                    NcclConnection::AllRanks => communicator.ranks(),
                    NcclConnection::Pair { from, to } if from == to => 1,
                    NcclConnection::Pair { .. } => 2,
                };
                communicator.connections.get(&connection).is_some_and(|opened| opened.len() == ranks_needed)
            }
        }
    }
}

/// The calls that a group makes on one stream.
struct StreamCalls {
    stream: Handle<Stream>,
    calls: Vec<NcclCall>,
}

#[derive(Default)]
struct Group {
    depth: usize,
    rendezvous: Vec<(Handle<Communicator>, Rendezvous)>,
    streams: Vec<StreamCalls>,
}

thread_local! {
    static GROUP: RefCell<Group> = RefCell::default();
}

/// Waits for the other ranks of `communicator` when the current group ends.
pub fn await_ranks(system: &mut Locked, communicator: Handle<Communicator>, rendezvous: Rendezvous) -> DriverResult {
    GROUP.with_borrow_mut(|group| group.rendezvous.push((communicator, rendezvous)));
    run_unless_grouped(system)
}

/// Queues `call` in `stream` when the current group ends.
pub fn add(system: &mut Locked, stream: Handle<Stream>, call: NcclCall) -> DriverResult {
    GROUP.with_borrow_mut(|group| match group.streams.iter_mut().find(|known| known.stream == stream) {
        Some(known) => known.calls.push(call),
        None => group.streams.push(StreamCalls { stream, calls: vec![call] }),
    });
    run_unless_grouped(system)
}

fn run_unless_grouped(system: &mut Locked) -> DriverResult {
    if GROUP.with_borrow(|group| group.depth > 0) {
        return Ok(());
    }
    let mut group = GROUP.take();
    // All ends are opened before any is waited for, which is what lets one thread drive several ranks.
    for (index, StreamCalls { calls, .. }) in group.streams.iter().enumerate() {
        for call in calls {
            let mut earlier_calls = group.streams[..index].iter().flat_map(|earlier| &earlier.calls);
            let uses_another_stream = earlier_calls.any(|other| other.member == call.member);
            Rule::NotEmulated.require(!uses_another_stream, "one rank using several streams in one group")?;
            let connections = &mut system.network.communicators.get_mut(call.communicator)?.connections;
            connections.entry(call.connection()).or_default().insert(call.rank);
            group.rendezvous.push((call.communicator, Rendezvous::Connection(call.connection())));
        }
    }
    for (communicator, rendezvous) in group.rendezvous {
        if system.network.communicators.get(communicator)?.transport.is_some() {
            wait_for_processes(system, communicator)?;
        } else {
            wait_for_threads(system, communicator, rendezvous)?;
        }
    }
    for StreamCalls { stream, calls } in group.streams {
        system.enqueue(stream, StreamCommand::Communicate(calls))?;
    }
    Ok(())
}

/// Across processes only the creation of a communicator blocks, so this serves for every rendezvous.
fn wait_for_processes(system: &mut Locked, communicator: Handle<Communicator>) -> DriverResult {
    let joined = system.poll_until(|system| match &system.network.communicators.get(communicator)?.transport {
        Some(transport) => transport.have_all_joined(),
        None => Ok(true),
    })?;
    Rule::Deadlock.require(joined, "the ranks of the other processes never join")
}

fn wait_for_threads(system: &mut Locked, handle: Handle<Communicator>, rendezvous: Rendezvous) -> DriverResult {
    let complete = system.wait_until(|system| {
        system.network.communicators.get(handle).is_ok_and(|communicator| rendezvous.is_complete(communicator))
    });
    Rule::Deadlock.require(
        complete,
        format_args!("the other ranks never join in {rendezvous:?}; a thread that drives several must group its calls"),
    )
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> Code {
    enter("ncclGroupStart", |_| {
        GROUP.with_borrow_mut(|group| group.depth += 1);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> Code {
    enter("ncclGroupEnd", |system| {
        let depth = GROUP.with_borrow(|group| group.depth.checked_sub(1));
        let depth = depth.ok_or_else(|| Rule::InvalidCall.broken("no group has been started"))?;
        GROUP.with_borrow_mut(|group| group.depth = depth);
        run_unless_grouped(system)
    })
}
