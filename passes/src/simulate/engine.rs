//! The event loop.
//!
//! A stream runs ahead by itself until it meets an exchange or an event that is not yet recorded. Only transfers affect
//! one another, so only they go through the queue.

use super::meetings::{Meeting, Meetings};
use super::player::{Course, Cursor, Moment, Player};
use super::pricing::Pricer;
use super::sharing::Links;
use super::transfers::{Matcher, Site, Transfers};
use super::{DeviceLoad, LinkLoad, Step};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use tg_ir::plan::InstructionKind;
use tg_ir::units::Seconds;
use tg_topology::{Channel, Processor};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Posted(Site),
    Delivered { flow: usize },
}

/// How one list went.
#[derive(Default)]
pub(super) struct Played {
    pub devices: BTreeMap<usize, Part>,
    pub critical_path: Vec<Step>,
    /// For each rank, the steps that held up its own end.
    pub paths: BTreeMap<usize, Vec<Step>>,
    /// All but the events, rank after rank.
    pub steps: Vec<Step>,
    pub links: Vec<LinkLoad>,
}

/// How one list went for one rank.
#[derive(Clone, Copy)]
pub(super) struct Part {
    pub load: DeviceLoad,
    pub end: Seconds,
    /// The communication on the critical path to that end.
    pub exposed: Seconds,
}

pub(super) struct Engine<'a> {
    players: FxHashMap<usize, Player<'a>>,
    transfers: Transfers,
    meetings: Vec<Meeting>,
    /// For each flow, how many of its two ends have been posted.
    posted: Vec<u8>,
    links: Links,
    /// Times are never negative, so their bits sort as they do.
    queue: BinaryHeap<Reverse<(u64, Event)>>,
}

impl<'a> Engine<'a> {
    /// `routines` says how each routine went that the list calls.
    pub fn new(matcher: &Matcher<'a>, pricer: &mut Pricer<'a>, routines: &[Played]) -> Self {
        let &Matcher { plan, topology, patterns, symmetry } = matcher;
        let (mut links, mut transfers, mut players) = (Links::default(), Transfers::default(), FxHashMap::default());
        // For each machine and routine, the most calls that one of its devices makes.
        let (mut meetings, mut most_calls) = (Meetings::default(), BTreeMap::<usize, Vec<usize>>::new());
        for (rank, &alike) in symmetry.alike.iter().enumerate().filter(|(_, alike)| **alike > 0) {
            let (device, lines) = (plan.mesh.devices[rank], &patterns.lines[plan.ranks[rank].program][..]);
            let mut load = DeviceLoad { rank, alike, compute: Seconds(0.0), communication: Seconds(0.0) };
            let (durations, mut calls) = (pricer.durations(rank, lines), vec![0; routines.len()]);
            let courses = lines.iter().zip(&*durations).map(|(line, &duration)| match *line.kind {
                InstructionKind::Call { routine, .. } => {
                    let part = routines[routine.index()].devices[&rank];
                    calls[routine.index()] += 1;
                    load.compute += part.load.compute;
                    load.communication += part.load.communication;
                    Course { duration: part.end.0, exposed: part.exposed.0, ..Course::default() }
                }
                InstructionKind::Library(_) => Course { duration: duration.0, ..Course::default() },
                _ => {
                    load.compute += duration;
                    Course { duration: duration.0, ..Course::default() }
                }
            });
            let courses = courses.collect();
            let one_stream = matches!(topology.device(device).processor, Processor::Cpu { .. });
            let (cursors, recorded) = Default::default();
            players.insert(rank, Player { lines, one_stream, courses, cursors, recorded, load });
            let most = most_calls.entry(topology.locate(device).machine).or_insert_with(|| calls.clone());
            most.iter_mut().zip(calls).for_each(|(most, calls)| *most = calls.max(*most));
            matcher.add(rank, &mut links, &mut transfers);
            matcher.add_meetings(rank, &mut links, &mut meetings);
        }
        for (number, routine) in routines.iter().enumerate() {
            for &LinkLoad { channel: channel @ Channel { machine, .. }, bytes, .. } in &routine.links {
                links.carry(topology, channel, bytes.0 as f64 * most_calls[&machine][number] as f64);
            }
        }

        let posted = vec![0; transfers.flows.len()];
        let mut engine = Self { players, transfers, meetings: vec![], posted, links, queue: BinaryHeap::new() };
        for (number, meeting) in meetings.all.iter().enumerate() {
            meeting.sites.iter().for_each(|&site| engine.course(site).meeting = Some(number));
        }
        engine.meetings = meetings.all;
        for (site, overhead) in std::mem::take(&mut engine.transfers.exchanges) {
            engine.course(site).duration = overhead.0;
        }
        for flow in 0..engine.posted.len() {
            for site in engine.ends(flow) {
                let course = engine.course(site);
                course.flows.push(flow);
                course.unfinished += 1;
            }
        }
        engine
    }

    fn player(&mut self, rank: usize) -> &mut Player<'a> {
        self.players.get_mut(&rank).expect("sites name only ranks that are played")
    }

    fn course(&mut self, site: Site) -> &mut Course {
        &mut self.player(site.rank).courses[site.instruction]
    }

    fn ends(&self, flow: usize) -> impl Iterator<Item = Site> + use<> {
        let flow = &self.transfers.flows[flow];
        std::iter::once(flow.sender).chain(flow.receiver)
    }

    /// Steps and paths are given only if they are `wanted`, since those of a long pipeline take much memory.
    pub fn run(mut self, wanted: bool) -> Played {
        let mut ranks: Vec<usize> = self.players.keys().copied().collect();
        ranks.sort_unstable();
        ranks.iter().for_each(|&rank| self.run_ahead(rank));
        loop {
            let queued = self.queue.peek().map_or(f64::INFINITY, |Reverse((time, _))| f64::from_bits(*time));
            let now = queued.min(self.links.next_end(&self.transfers.bundles));
            if !now.is_finite() {
                return self.report(&ranks, wanted);
            }
            for (flow, moving) in self.links.advance(now) {
                let path = self.transfers.bundles[self.transfers.flows[flow].bundle].path;
                let arrival = now + path.latency.0 + (moving * path.ramp.0).sqrt();
                self.queue.push(Reverse((arrival.to_bits(), Event::Delivered { flow })));
            }
            while let Some(&Reverse((_, event))) = self.queue.peek().filter(|next| next.0.0 == now.to_bits()) {
                self.queue.pop();
                match event {
                    Event::Posted(site) => self.post(site, now),
                    Event::Delivered { flow } => self.deliver(flow, now),
                }
            }
        }
    }

    /// Runs the streams of `rank` as far as they go without help from other ranks.
    fn run_ahead(&mut self, rank: usize) {
        let mut posts = Vec::new();
        let player = self.player(rank);
        loop {
            let before = player.cursors.map(|cursor| cursor.next);
            posts.extend([0, 1].map(|lane| player.run_stream(lane)).into_iter().flatten());
            if player.cursors.map(|cursor| cursor.next) == before {
                break;
            }
        }
        self.queue.extend(posts.into_iter().map(|(time, site)| Reverse((time.to_bits(), Event::Posted(site)))));
    }

    /// All have arrived, and nothing else can change how long each takes.
    fn adjourn(&mut self, meeting: usize) {
        let sites = std::mem::take(&mut self.meetings[meeting].sites);
        let began = sites.iter().map(|&site| self.course(site).reached).reduce(Moment::latest).unwrap_or_default();
        for site in sites {
            let end = began.time + self.course(site).duration;
            self.finish(site, began, end);
        }
    }

    fn post(&mut self, site: Site, now: f64) {
        if let Some(meeting) = self.course(site).meeting {
            self.meetings[meeting].missing -= 1;
            if self.meetings[meeting].missing == 0 {
                self.adjourn(meeting);
            }
            return;
        }
        let flows = std::mem::take(&mut self.course(site).flows);
        if flows.is_empty() {
            let reached = self.course(site).reached;
            self.finish(site, reached, now);
        }
        for flow in flows {
            self.posted[flow] += 1;
            if self.posted[flow] == 2 {
                // What the compute stream waits for is on the critical path, so it goes first.
                let urgent = self.ends(flow).any(|end| self.players[&end.rank].lane(end.instruction) == 0);
                self.links.start(flow, self.transfers.flows[flow].bundle, &self.transfers.bundles, urgent);
            }
        }
    }

    fn deliver(&mut self, flow: usize, now: f64) {
        let began = self.ends(flow).map(|end| self.course(end).reached).reduce(Moment::latest).unwrap_or_default();
        for site in self.ends(flow) {
            let course = self.course(site);
            course.unfinished -= 1;
            if course.unfinished == 0 {
                self.finish(site, began, now);
            }
        }
    }

    fn finish(&mut self, site: Site, began: Moment, now: f64) {
        let player = self.player(site.rank);
        let course = &mut player.courses[site.instruction];
        (course.began, course.end) = (began, now);
        // The time inside a routine is counted already.
        let is_call = matches!(*player.lines[site.instruction].kind, InstructionKind::Call { .. });
        player.load.communication += Seconds(if is_call { began.time } else { now } - course.reached.time);
        let clock = Moment { time: now, after: Some(site) };
        player.cursors[player.lane(site.instruction)] = Cursor { next: site.instruction + 1, clock, is_waiting: false };
        self.run_ahead(site.rank);
    }

    fn step(&self, Site { rank, instruction }: Site) -> Step {
        let Player { lines, courses, .. } = &self.players[&rank];
        let Course { began, end, .. } = courses[instruction];
        Step { rank, instruction: lines[instruction].outer, start: Seconds(began.time), end: Seconds(end) }
    }

    /// The lines that led up to a moment, last first, each with the communication in it.
    fn path_to(&self, moment: Moment) -> impl Iterator<Item = (Step, Seconds)> {
        let course = |site: Site| &self.players[&site.rank].courses[site.instruction];
        std::iter::successors(moment.after, move |&site| course(site).began.after).map(move |site| {
            let (step, action) = (self.step(site), &self.players[&site.rank].lines[site.instruction].kind);
            (step, if action.collective().is_some() { step.end - step.start } else { Seconds(course(site).exposed) })
        })
    }

    fn report(&self, ranks: &[usize], wanted: bool) -> Played {
        let part = |&rank: &usize| {
            let (load, end) = (self.players[&rank].load, self.players[&rank].end());
            (rank, Part { load, end: Seconds(end.time), exposed: self.path_to(end).map(|step| step.1).sum() })
        };
        let devices: BTreeMap<usize, Part> = ranks.iter().map(part).collect();
        let path = |rank: &usize| {
            let mut path: Vec<Step> = self.path_to(self.players[rank].end()).map(|step| step.0).collect();
            path.reverse();
            path
        };
        let last = ranks.iter().reduce(|last, rank| if devices[rank].end > devices[last].end { rank } else { last });
        let (critical_path, ranks) = (last.map_or(vec![], path), if wanted { ranks } else { &[] });
        let paths = ranks.iter().map(|rank| (*rank, path(rank))).collect();
        let steps = ranks.iter().flat_map(|&rank| {
            let lines = self.players[&rank].lines.iter().enumerate();
            let timed =
                lines.filter(|(_, line)| !matches!(*line.kind, InstructionKind::Record(_) | InstructionKind::Wait(_)));
            timed.map(move |(instruction, _)| self.step(Site { rank, instruction }))
        });
        Played { devices, paths, critical_path, steps: steps.collect(), links: self.links.loads() }
    }
}
