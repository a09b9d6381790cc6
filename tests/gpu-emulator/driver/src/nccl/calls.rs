//! The exported sends, receives and collectives, and the checks on their arguments.

use std::ffi::c_int;

use super::{Code, groups};
use crate::failure::{DriverResult, Rule};
use crate::handles::Handle;
use crate::state::context::Context;
use crate::state::nccl::call::{NcclCall, Operation};
use crate::state::nccl::communicator::Member;
use crate::state::nccl::elements::{Element, Reduction};
use crate::state::stream::Stream;
use crate::system::{System, enter};

/// The arguments that every call has.
struct Arguments {
    source: u64,
    destination: u64,
    count: usize,
    datatype: c_int,
    member: Handle<Member>,
    stream: Handle<Stream>,
}

impl Arguments {
    fn submit(self, name: &str, operation: DriverResult<Operation>) -> Code {
        let Arguments { source, destination, count, datatype, member, stream } = self;
        enter(name, |system| {
            let operation = operation?;
            let element = Element::numbered(datatype)?;
            let &Member { communicator, rank, context: member_context, .. } = system.network.members.get(member)?;
            let ranks = system.network.communicators.get(communicator)?.ranks();
            let (stream, context) = system.stream(stream)?;
            system.same_context(("the communicator", member_context), ("the stream", context))?;
            let call = NcclCall { member, communicator, rank, operation, element, count, source, destination };
            if let Operation::Send { to: peer } | Operation::Receive { from: peer } = operation {
                Rule::InvalidCall.require(peer < ranks, format_args!("{call}, but there are {ranks} ranks"))?;
            }
            check_buffers(system, context, &call, ranks)?;
            groups::add(system, stream, call)
        })
    }
}

struct BufferLayout {
    source_bytes: usize,
    destination_bytes: usize,
    /// How far the source lies above the destination if the call is in place. It wraps if the source lies below.
    in_place_offset: u64,
}

impl BufferLayout {
    fn of(call: &NcclCall, ranks: usize) -> BufferLayout {
        let share = call.share_bytes();
        let all_shares = share.saturating_mul(ranks);
        let share_offset = share.saturating_mul(call.rank) as u64;
        let (source_bytes, destination_bytes, in_place_offset) = match call.operation {
            Operation::Send { .. } => (share, 0, 0),
            Operation::Receive { .. } => (0, share, 0),
            Operation::AllReduce(_) => (share, share, 0),
            Operation::AllGather => (share, all_shares, share_offset),
            Operation::ReduceScatter(_) => (all_shares, share, share_offset.wrapping_neg()),
        };
        BufferLayout { source_bytes, destination_bytes, in_place_offset }
    }
}

/// Checks that the buffers are aligned, lie on the device of `context`, and overlap only as an in-place call's do.
fn check_buffers(system: &mut System, context: Handle<Context>, call: &NcclCall, ranks: usize) -> DriverResult {
    let &NcclCall { source, destination, element, .. } = call;
    let BufferLayout { source_bytes, destination_bytes, in_place_offset } = BufferLayout::of(call, ranks);
    for (address, bytes) in [(source, source_bytes), (destination, destination_bytes)] {
        if bytes > 0 {
            system.check_owned(context, address, bytes)?;
            Rule::InvalidCall.require(address.is_multiple_of(element.bytes() as u64), "a buffer is misaligned")?;
        }
    }
    let overlap = source_bytes > 0
        && destination_bytes > 0
        && source < destination + destination_bytes as u64
        && destination < source + source_bytes as u64;
    let in_place = source.wrapping_sub(destination) == in_place_offset;
    Rule::InvalidCall
        .require(!overlap || in_place, format_args!("{call} with buffers that overlap but are not in place"))
}

#[unsafe(no_mangle)]
extern "C" fn ncclSend(
    source: u64,
    count: usize,
    datatype: c_int,
    peer: c_int,
    member: Handle<Member>,
    stream: Handle<Stream>,
) -> Code {
    Arguments { source, destination: 0, count, datatype, member, stream }
        .submit("ncclSend", Ok(Operation::Send { to: peer as usize }))
}

#[unsafe(no_mangle)]
extern "C" fn ncclRecv(
    destination: u64,
    count: usize,
    datatype: c_int,
    peer: c_int,
    member: Handle<Member>,
    stream: Handle<Stream>,
) -> Code {
    Arguments { source: 0, destination, count, datatype, member, stream }
        .submit("ncclRecv", Ok(Operation::Receive { from: peer as usize }))
}

#[unsafe(no_mangle)]
extern "C" fn ncclAllGather(
    source: u64,
    destination: u64,
    count: usize,
    datatype: c_int,
    member: Handle<Member>,
    stream: Handle<Stream>,
) -> Code {
    Arguments { source, destination, count, datatype, member, stream }.submit("ncclAllGather", Ok(Operation::AllGather))
}

macro_rules! reducing_collectives {
    ($($name:ident: $operation:path;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(
            source: u64,
            destination: u64,
            count: usize,
            datatype: c_int,
            reduction: c_int,
            member: Handle<Member>,
            stream: Handle<Stream>,
        ) -> Code {
            Arguments { source, destination, count, datatype, member, stream }
                .submit(stringify!($name), Reduction::numbered(reduction).map($operation))
        }
    )*};
}

reducing_collectives! {
    ncclAllReduce: Operation::AllReduce;
    ncclReduceScatter: Operation::ReduceScatter;
}
