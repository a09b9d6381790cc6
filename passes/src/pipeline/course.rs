//! What each device of a pipeline does in one call of an entry: its calls of segments, the hand-overs between them, and how
//! long it keeps what passes from one to another.
//!
//! Slots that are made and used by the same sites form a **parcel**, and a device keeps one turn's parcel in a **frame**.

use super::moments::{Moment, Site};
use super::segments::Segmented;
use super::timetable::timetable;
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use tg_ir::module::Entry;

/// A parcel, and its turn. One that is made once has turn 0.
pub type Frame = (usize, u64);

#[derive(Clone, Debug)]
pub enum Stop {
    /// Of the segment with this number.
    Call { segment: usize, turn: u64 },
    /// What is sent and what is received, each with the other device. `after` is the moment of one call of the tick.
    HandOver { after: Moment, sends: Vec<(Frame, usize)>, receives: Vec<(Frame, usize)> },
}

#[derive(Clone, Debug, Default)]
pub struct Route {
    pub stops: Vec<Stop>,
    /// When each frame is needed. Stop `n` is at time `n + 1`, after the inputs arrive and before the outputs leave.
    pub frames: BTreeMap<Frame, Range<usize>>,
}

pub struct Course {
    /// The slots of each parcel.
    pub parcels: Vec<Vec<usize>>,
    /// For each segment of the entry, the parcels that it touches.
    pub touched: BTreeMap<usize, Vec<usize>>,
    /// One for each device.
    pub routes: Vec<Route>,
}

impl Route {
    fn need(&mut self, frame: Frame, time: usize) {
        self.frames.entry(frame).or_insert(time..time).end = time + 1;
    }
}

impl Course {
    /// `entry` is the one with this number in the module that was taken apart.
    pub fn new(whole: &Segmented, number: usize, entry: &Entry, devices: usize) -> Self {
        let own = whole.segments.iter().enumerate().filter(|(_, segment)| segment.0 == number);
        let segments: BTreeMap<Site, usize> = own.map(|(segment, &(_, site))| (site, segment)).collect();
        let (parcels, [inputs, outputs]) = (parcels(whole, number), &whole.ports[number]);
        let first = |parcel: usize| &whole.slots[parcels[parcel][0]];
        let mut touched: BTreeMap<usize, Vec<usize>> = segments.values().map(|&segment| (segment, vec![])).collect();
        for parcel in 0..parcels.len() {
            for site in first(parcel).maker.iter().chain(&first(parcel).users) {
                touched.entry(segments[site]).or_default().push(parcel);
            }
        }
        let parcel_of: FxHashMap<usize, usize> =
            parcels.iter().enumerate().map(|(parcel, slots)| (slots[0], parcel)).collect();

        let mut routes = vec![Route::default(); devices];
        for &slot in inputs {
            whole.holders_of(slot).into_iter().for_each(|device| routes[device].need((parcel_of[&slot], 0), 0));
        }
        for tick in ticks(&segments, entry, devices) {
            let mut handed = vec![[vec![], vec![]]; devices];
            for &(site, turn) in &tick {
                let (segment, route) = (segments.get(&site).copied(), &mut routes[site.device]);
                route.stops.extend(segment.map(|segment| Stop::Call { segment, turn }));
                for &parcel in segment.iter().flat_map(|segment| &touched[segment]) {
                    let frame = (parcel, if first(parcel).is_per_turn { turn } else { 0 });
                    route.need(frame, route.stops.len());
                    // A total is handed over once it is whole.
                    let is_made = first(parcel).is_per_turn || !matches!(site.moment, Moment::Turn(..));
                    for device in receivers(whole, parcels[parcel][0], site).filter(|_| is_made) {
                        handed[site.device][0].push((frame, device));
                        handed[device][1].push((frame, site.device));
                    }
                }
            }
            if tick[0].0.moment == Moment::After(0) {
                for parcel in (0..parcels.len()).filter(|&parcel| !first(parcel).is_per_turn) {
                    let Some(site @ Site { moment: Moment::Turn(..), .. }) = first(parcel).maker else { continue };
                    for device in receivers(whole, parcels[parcel][0], site) {
                        handed[site.device][0].push(((parcel, 0), device));
                        handed[device][1].push(((parcel, 0), site.device));
                    }
                }
            }
            for (route, [sends, receives]) in
                routes.iter_mut().zip(handed).filter(|(_, own)| own.iter().any(|list| !list.is_empty()))
            {
                sends.iter().chain(&receives).for_each(|&(frame, _)| route.need(frame, route.stops.len() + 1));
                route.stops.push(Stop::HandOver { after: tick[0].0.moment, sends, receives });
            }
        }
        for &slot in outputs {
            for device in whole.holders_of(slot) {
                let end = routes[device].stops.len() + 1;
                routes[device].need((parcel_of[&slot], 0), end);
            }
        }
        Self { parcels, touched, routes }
    }
}

impl Segmented {
    /// The devices to which the host gives an input, or from which it takes an output.
    pub fn holders_of(&self, slot: usize) -> BTreeSet<usize> {
        match &self.slots[slot] {
            slot if slot.maker.is_none() && slot.users.is_empty() => [0].into(),
            slot => slot
                .maker
                .map_or_else(|| slot.users.iter().map(|site| site.device).collect(), |site| [site.device].into()),
        }
    }
}

/// The other devices that use a slot, if `site` makes it.
fn receivers(whole: &Segmented, slot: usize, site: Site) -> impl Iterator<Item = usize> {
    let slot = &whole.slots[slot];
    let others =
        slot.users.iter().map(|user| user.device).filter(|&device| device != site.device && slot.maker == Some(site));
    others.collect::<BTreeSet<usize>>().into_iter()
}

fn parcels(whole: &Segmented, entry: usize) -> Vec<Vec<usize>> {
    let (mut parcels, mut numbers) = (Vec::<Vec<usize>>::new(), FxHashMap::default());
    for (number, slot) in whole.slots.iter().enumerate().filter(|(_, slot)| slot.entry == entry) {
        let parcel = if slot.is_per_turn {
            *numbers.entry((slot.maker, &slot.users)).or_insert(parcels.len())
        } else {
            parcels.len()
        };
        parcels.resize_with(parcels.len().max(parcel + 1), Vec::new);
        parcels[parcel].push(number);
    }
    parcels
}

/// For each tick, the sites that may run in it, each with its turn.
fn ticks(segments: &BTreeMap<Site, usize>, entry: &Entry, devices: usize) -> Vec<Vec<(Site, u64)>> {
    let mut moments: BTreeSet<Moment> = segments.keys().map(|site| site.moment).collect();
    let stage = |moment: &Moment| if let Moment::Turn(_, stage) = moment { Some(*stage) } else { None };
    let laps = moments.iter().filter_map(stage).max().unwrap_or(0) / devices + 1;
    moments.insert(Moment::After(0));
    let everywhere = |&moment: &Moment| (0..devices).map(|device| (Site { moment, device }, 0)).collect();
    let turns = entry.micro_batching.into_iter().flat_map(|turns| timetable(turns, devices, laps, entry.trains())).map(
        |visits| {
            let site = |visit: &super::timetable::Visit| Site {
                moment: Moment::Turn(visit.pass, visit.stage),
                device: visit.stage % devices,
            };
            visits.iter().map(|visit| (site(visit), visit.turn)).collect()
        },
    );
    let [before, after] =
        [moments.range(..=Moment::Clearing), moments.range(Moment::After(0)..)].map(|own| own.map(everywhere));
    before.chain(turns).chain(after).collect()
}
