//! Communicators: creating, splitting and destroying them.

use std::ffi::{c_int, c_void};

use super::Code;
use super::groups::{self, Rendezvous};
use crate::failure::{DriverResult, Failure, Rule};
use crate::handles::{Handle, Out, put};
use crate::state::nccl::INVALID_USAGE;
use crate::state::nccl::communicator::{Communicator, Member, SplitRequest, UniqueId};
use crate::state::nccl::file_transport::FileTransport;
use crate::system::{Locked, System, enter};

/// `NCCL_SPLIT_NOCOLOR`
const NO_COLOR: c_int = -1;

impl System {
    /// Makes `member` a rank of `communicator`.
    fn join(&mut self, member: Handle<Member>, communicator: Handle<Communicator>, rank: usize) -> DriverResult {
        let member = self.network.members.get_mut(member)?;
        member.communicator = communicator;
        member.rank = rank;
        let device = Some(self.contexts.get(member.context)?.device);
        let devices = &mut self.network.communicators.get_mut(communicator)?.devices;
        Rule::MismatchedCollective
            .require(devices.get(rank) == Some(&None), format_args!("rank {rank} is taken or too high"))?;
        if devices.contains(&device) {
            return Err(Failure::Code(INVALID_USAGE));
        }
        devices[rank] = device;
        Ok(())
    }

    /// Fails if `member` is dead, or comes from a split that is not yet complete.
    fn communicator_of(&self, member: Handle<Member>) -> DriverResult<&Communicator> {
        self.network.communicators.get(self.network.members.get(member)?.communicator)
    }

    /// Makes the communicators of a split for which every rank has asked.
    fn complete_split(&mut self, parent: Handle<Communicator>, index: usize) -> DriverResult {
        let requests = &mut self.network.communicators.get_mut(parent)?.splits[index];
        requests.sort_by_key(|request| (request.color, request.key, request.rank));
        let mut children_by_color: Vec<Vec<Handle<Member>>> = Vec::new();
        for same_color in requests.chunk_by(|a, b| a.color == b.color) {
            if same_color[0].color != NO_COLOR {
                children_by_color.push(same_color.iter().filter_map(|request| request.child).collect());
            }
        }
        for children in children_by_color {
            let communicator = self.network.communicators.insert(Communicator::new(None, children.len()));
            for (rank, child) in children.into_iter().enumerate() {
                self.join(child, communicator, rank)?;
            }
        }
        Ok(())
    }
}

fn rank_count(count: c_int) -> DriverResult<usize> {
    Rule::InvalidCall.require(count > 0, "there must be a rank")?;
    Ok(count as usize)
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(out: Out<UniqueId>) -> Code {
    enter("ncclGetUniqueId", |system| {
        system.network.ids_issued += 1;
        put(out, UniqueId::new(system.network.ids_issued, std::process::id()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRank(out: Out<Handle<Member>>, ranks: c_int, id: UniqueId, rank: c_int) -> Code {
    enter("ncclCommInitRank", |system| {
        let ranks = rank_count(ranks)?;
        let context = system.current_context()?;
        let communicators = &mut system.network.communicators;
        let known = communicators.iter().find(|(_, known)| known.id == Some(id)).map(|(handle, _)| handle);
        let communicator = known.unwrap_or_else(|| communicators.insert(Communicator::new(Some(id), ranks)));
        let agreed = communicators.get(communicator)?.ranks();
        Rule::MismatchedCollective
            .require(agreed == ranks, format_args!("ranks count both {agreed} and {ranks} of themselves"))?;
        let member = system.network.members.insert(Member::new(context));
        system.join(member, communicator, rank as usize)?;
        if let Some(meeting_place) = &system.settings.meeting_place {
            let folder = meeting_place.join(id.folder_name());
            let device = system.contexts.get(context)?.device;
            let transport = &mut system.network.communicators.get_mut(communicator)?.transport;
            transport.get_or_insert_with(|| FileTransport::new(folder, ranks)).join(rank as usize, device)?;
        }
        put(out, member)?;
        groups::await_ranks(system, communicator, Rendezvous::Creation)
    })
}

/// # Safety
/// `out` must have room for `count` handles, and `devices` must be null or hold `count` ordinals.
#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitAll(out: *mut Handle<Member>, count: c_int, devices: *const c_int) -> Code {
    enter("ncclCommInitAll", |system| {
        Rule::InvalidCall.require(!out.is_null(), "the pointer for the communicators is null")?;
        let count = rank_count(count)?;
        let communicator = system.network.communicators.insert(Communicator::new(None, count));
        for rank in 0..count {
            // SAFETY: the caller vouches for `count` ordinals.
            let ordinal = if devices.is_null() { rank as c_int } else { unsafe { *devices.add(rank) } };
            let device = system
                .device(ordinal)
                .map_err(|_| Rule::InvalidCall.broken(format_args!("there is no GPU {ordinal}")))?;
            let context = system.retain_primary(device);
            let member = system.network.members.insert(Member { retains_context: true, ..Member::new(context) });
            system.join(member, communicator, rank)?;
            // SAFETY: the caller vouches for room for `count` handles.
            unsafe { out.add(rank).write(member) };
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommSplit(
    parent: Handle<Member>,
    color: c_int,
    key: c_int,
    out: Out<Handle<Member>>,
    config: *mut c_void,
) -> Code {
    enter("ncclCommSplit", |system| {
        Rule::NotEmulated.require(config.is_null(), "a communicator configuration")?;
        Rule::InvalidCall.require(color >= NO_COLOR, "a color may not be negative")?;
        let network = &mut system.network;
        let &Member { context, communicator: handle, rank, splits: index, .. } = network.members.get(parent)?;
        network.members.get_mut(parent)?.splits += 1;
        let child = (color != NO_COLOR).then(|| network.members.insert(Member::new(context)));
        let communicator = network.communicators.get_mut(handle)?;
        if communicator.splits.len() == index {
            communicator.splits.push(Vec::new());
        }
        communicator.splits[index].push(SplitRequest { color, key, rank, child });
        if communicator.has_split(index) {
            system.complete_split(handle, index)?;
        }
        put(out, child.unwrap_or(Handle::NULL))?;
        groups::await_ranks(system, handle, Rendezvous::Split(index))
    })
}

fn flush(system: &mut Locked, member: Handle<Member>) -> DriverResult {
    let last = system.network.members.get(member)?.last;
    system.finish(last.as_slice())
}

/// Frees a member. Its calls that have not been matched, now or later, do nothing.
fn release(system: &mut Locked, handle: Handle<Member>) -> DriverResult {
    let member = system.network.members.remove(handle)?;
    system.retire_calls(|pending| pending.call.member == handle);
    let device = system.contexts.get(member.context)?.device;
    if member.retains_context { system.release_primary(device) } else { Ok(()) }
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommFinalize(member: Handle<Member>) -> Code {
    enter("ncclCommFinalize", |system| flush(system, member))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDestroy(member: Handle<Member>) -> Code {
    enter("ncclCommDestroy", |system| {
        if member == Handle::NULL {
            return Ok(());
        }
        flush(system, member)?;
        release(system, member)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(member: Handle<Member>) -> Code {
    enter("ncclCommAbort", |system| if member == Handle::NULL { Ok(()) } else { release(system, member) })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(member: Handle<Member>, error: Out<Code>) -> Code {
    enter("ncclCommGetAsyncError", |system| system.communicator_of(member).and_then(|_| put(error, 0)))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommCount(member: Handle<Member>, count: Out<c_int>) -> Code {
    enter("ncclCommCount", |system| put(count, system.communicator_of(member)?.ranks() as c_int))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommUserRank(member: Handle<Member>, rank: Out<c_int>) -> Code {
    enter("ncclCommUserRank", |system| {
        // A member has no rank until it has a communicator.
        system.communicator_of(member)?;
        put(rank, system.network.members.get(member)?.rank as c_int)
    })
}
