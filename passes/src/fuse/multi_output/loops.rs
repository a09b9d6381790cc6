//! Lines up the loops of two nests, so that in each iteration both are at the same element of a tensor that they share.
//!
//! The **host** keeps its loops and their roles, and the **guest** takes them over. Both are first split until they step
//! through the tensor by the same strides: `4096 parallel` and `64 parallel, 64 reduced` become two loops of 64.

use tg_ir::kernel::{Affine, LoopRole, Nest, NestKind};

/// Both nests, with the same loops.
pub struct AlignedNests {
    pub host: Nest,
    pub guest: Nest,
    /// The loop along which the shared tensor is contiguous, if it has several elements.
    pub innermost: Option<usize>,
}

/// `anchors` are the host's index into the shared tensor, and the guest's.
pub fn align(host: &Nest, guest: &Nest, anchors: [&Affine; 2]) -> Option<AlignedNests> {
    let host_steps = steps(host, anchors[0])?;
    let guest_steps = steps(guest, anchors[1])?;
    let points = |steps: &[Step]| steps.iter().map(|step| step.extent).product::<u64>();
    let guest_points: u64 = guest.loops.iter().map(|each| each.extent).product();
    if anchors[0].offset != anchors[1].offset
        || points(&guest_steps) != guest_points
        || points(&host_steps) != guest_points
    {
        return None;
    }

    let mut boundaries: Vec<u64> = host_steps.iter().chain(&guest_steps).map(|step| step.stride).collect();
    boundaries.sort_unstable();
    boundaries.dedup();
    let (host, host_anchor) = split_at(host, anchors[0], &boundaries)?;
    let (mut guest, guest_anchor) = split_at(guest, anchors[1], &boundaries)?;

    // For each loop of the host, the guest's that it stands for.
    let mut partners = vec![None; host.loops.len()];
    for (number, own) in guest.loops.iter().enumerate().filter(|(_, own)| own.extent > 1) {
        let is_partner = |other: &usize| {
            host_anchor.strides[*other] == guest_anchor.strides[number] && host.loops[*other].extent == own.extent
        };
        let partner = (0..host.loops.len()).find(is_partner)?;
        if partners[partner].replace(number).is_some() {
            return None;
        }
    }
    has_suitable_roles(&host, &guest, &partners).then_some(())?;

    for index in guest.affines_mut() {
        index.strides = partners.iter().map(|partner| partner.map_or(0, |number| index.strides[number])).collect();
    }
    guest.loops.clone_from(&host.loops);
    let innermost =
        (0..host.loops.len()).find(|&number| partners[number].is_some() && host_anchor.strides[number] == 1);
    Some(AlignedNests { host, guest, innermost })
}

/// A pointwise guest runs for each element or else for each row of the host. A reduction must have the host's rows.
fn has_suitable_roles(host: &Nest, guest: &Nest, partners: &[Option<usize>]) -> bool {
    let loops = || host.loops.iter().zip(partners).filter(|(own, _)| own.extent > 1);
    if guest.kind() == NestKind::Reduction {
        return loops().all(|(own, partner)| partner.is_some_and(|number| guest.loops[number].role == own.role));
    }
    let runs_for_each_row = loops().all(|(own, partner)| partner.is_some() == (own.role != LoopRole::Reduced));
    runs_for_each_row || host.kind() != NestKind::Matmul && loops().all(|(_, partner)| partner.is_some())
}

struct Step {
    stride: u64,
    extent: u64,
}

/// The loops that move an index. None if one moves it backwards.
fn steps(nest: &Nest, index: &Affine) -> Option<Vec<Step>> {
    let moving = nest.loops.iter().zip(&index.strides).filter(|&(own, &stride)| own.extent > 1 && stride != 0);
    moving.map(|(own, &stride)| Some(Step { stride: stride.try_into().ok()?, extent: own.extent })).collect()
}

/// Splits each loop whose steps through `anchor` would pass one of the sorted `boundaries`.
fn split_at(nest: &Nest, anchor: &Affine, boundaries: &[u64]) -> Option<(Nest, Affine)> {
    let mut nest = nest.clone();
    let mut anchor = anchor.clone();
    for &boundary in boundaries {
        let passes = |number: &usize| {
            let stride = anchor.strides[*number].unsigned_abs();
            stride < boundary && boundary < stride * nest.loops[*number].extent
        };
        let Some(number) = (0..nest.loops.len()).find(passes) else { continue };
        let stride = anchor.strides[number].unsigned_abs();
        let inner_extent = boundary / stride;
        if !boundary.is_multiple_of(stride) || !nest.loops[number].extent.is_multiple_of(inner_extent) {
            return None;
        }
        for index in nest.affines_mut().chain([&mut anchor]) {
            index.strides.insert(number, index.strides[number] * inner_extent as i64);
        }
        nest.loops.insert(number, nest.loops[number]);
        nest.loops[number].extent /= inner_extent;
        nest.loops[number + 1].extent = inner_extent;
    }
    Some((nest, anchor))
}
