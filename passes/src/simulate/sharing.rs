//! Transfers as fluids that share links.
//!
//! Urgent transfers are served first, and the others get what is left. Among equals the rates are max-min fair: all
//! rise together until a link is full, which fixes the rates of those that cross it.

use super::LinkLoad;
use super::transfers::Bundle;
use rustc_hash::FxHashMap;
use tg_ir::units::{Bytes, Seconds};
use tg_topology::{Channel, Topology};

/// Amounts that differ by less than this share are equal, so that rounding does not split simultaneous events.
const TOLERANCE: f64 = 1e-9;

#[derive(Default)]
pub(super) struct Links {
    numbers: FxHashMap<Channel, usize>,
    channels: Vec<Pipe>,
    moving: Vec<Moving>,
    /// The time up to which `moving` has been advanced.
    now: f64,
    /// When the next transfer ends, if `moving` has not changed since its rates were set.
    next_end: Option<f64>,
}

struct Pipe {
    channel: Channel,
    capacity: f64,
    carried: f64,
    /// While rates are being set: the capacity not yet given out, and how many transfers still want some.
    spare: f64,
    wanted: f64,
}

struct Moving {
    flow: usize,
    bundle: usize,
    urgent: bool,
    started: f64,
    remaining: f64,
    rate: f64,
}

impl Links {
    /// A small number for `channel`.
    pub fn number(&mut self, topology: &Topology, channel: Channel) -> usize {
        *self.numbers.entry(channel).or_insert_with(|| {
            let capacity = topology.link(channel).sustained().0;
            self.channels.push(Pipe { channel, capacity, carried: 0.0, spare: 0.0, wanted: 0.0 });
            self.channels.len() - 1
        })
    }

    /// Counts bytes that contend with no others.
    pub fn carry(&mut self, topology: &Topology, channel: Channel, bytes: f64) {
        if bytes > 0.0 {
            let pipe = self.number(topology, channel);
            self.channels[pipe].carried += bytes;
        }
    }

    /// Starts a flow at the time last advanced to.
    pub fn start(&mut self, flow: usize, bundle: usize, bundles: &[Bundle], urgent: bool) {
        let remaining = bundles[bundle].bytes.0 as f64;
        bundles[bundle].crossings.iter().for_each(|&(pipe, count)| self.channels[pipe].carried += count * remaining);
        self.moving.push(Moving { flow, bundle, urgent, started: self.now, remaining, rate: 0.0 });
        self.next_end = None;
    }

    /// When the next flow sends its last byte; infinite if none is moving.
    pub fn next_end(&mut self, bundles: &[Bundle]) -> f64 {
        if let Some(end) = self.next_end {
            return end;
        }
        self.channels.iter_mut().for_each(|pipe| pipe.spare = pipe.capacity);
        self.share(true, bundles);
        self.share(false, bundles);
        let soonest = self.moving.iter().map(|flow| flow.remaining / flow.rate).fold(f64::INFINITY, f64::min);
        *self.next_end.insert(self.now + soonest)
    }

    fn share(&mut self, urgent: bool, bundles: &[Bundle]) {
        let pipes = &mut self.channels;
        let mut rising: Vec<&mut Moving> = self.moving.iter_mut().filter(|flow| flow.urgent == urgent).collect();
        let mut level = 0.0;
        while !rising.is_empty() {
            pipes.iter_mut().for_each(|pipe| pipe.wanted = 0.0);
            let crossings = rising.iter().flat_map(|flow| &bundles[flow.bundle].crossings);
            crossings.for_each(|&(pipe, count)| pipes[pipe].wanted += count);
            let rises = pipes.iter().filter(|pipe| pipe.wanted > 0.0).map(|pipe| pipe.spare / pipe.wanted);
            let rise = rises.fold(f64::INFINITY, f64::min);
            level += rise;
            for pipe in pipes.iter_mut() {
                let spare = pipe.spare - rise * pipe.wanted;
                pipe.spare = if spare > pipe.capacity * TOLERANCE { spare } else { 0.0 };
            }
            rising.retain_mut(|flow| {
                flow.rate = level;
                bundles[flow.bundle].crossings.iter().all(|&(pipe, _)| pipes[pipe].spare > 0.0)
            });
        }
    }

    /// Moves on to `time`, which is no later than [`Self::next_end`]. Gives the flows that have sent their last byte,
    /// each with the seconds for which it was moving.
    pub fn advance(&mut self, time: f64) -> Vec<(usize, f64)> {
        let mut ended = Vec::new();
        let elapsed = time - std::mem::replace(&mut self.now, time);
        self.moving.retain_mut(|flow| {
            flow.remaining -= flow.rate * elapsed;
            let done = flow.remaining <= flow.rate * (elapsed * TOLERANCE + time * f64::EPSILON);
            ended.extend(done.then_some((flow.flow, time - flow.started)));
            !done
        });
        if !ended.is_empty() || self.next_end == Some(time) {
            self.next_end = None;
        }
        ended
    }

    pub fn loads(&self) -> Vec<LinkLoad> {
        let load = |pipe: &Pipe| LinkLoad {
            channel: pipe.channel,
            bytes: Bytes(pipe.carried.round() as u64),
            busy: Seconds(pipe.carried / pipe.capacity),
        };
        let mut loads: Vec<_> = self.channels.iter().map(load).collect();
        loads.sort_by(|a, b| b.busy.0.total_cmp(&a.busy.0).then(a.channel.cmp(&b.channel)));
        loads
    }
}
