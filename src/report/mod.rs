//! Everything that tg says about a plan.
//!
//! `course`, `memory`, `collectives` and `conflict` work out the facts. `summary`, `json`, `explain`, `difference`,
//! `gates`, `sweep` and `page` each present some of them, so that no two reports can disagree.

mod collectives;
mod conflict;
mod course;
pub mod difference;
pub mod explain;
pub mod gates;
mod json;
mod memory;
pub mod page;
pub mod source;
mod summary;
pub mod sweep;
pub mod table;

use rustc_hash::FxHashMap;
use std::hash::Hash;
use tg_ir::layout::{Layout, Mesh};
use tg_ir::module::StorageKind;
use tg_ir::plan::{Plan, Port};
use tg_ir::text;
use tg_ir::types::TensorType;
use tg_ir::units::{Bytes, Flops, Seconds};
use tg_passes::partition::{Candidate, Family};

/// The most characters of a cut that a table shows.
const LONGEST_CUT: usize = 32;

/// The figures of one call, each on the device where it is greatest.
struct Figures {
    flops: Flops,
    peak: Bytes,
    sent: Bytes,
}

impl Figures {
    fn of(plan: &Plan, entry: usize) -> Self {
        let first_of = |program| plan.ranks.iter().position(|member| member.program == program);
        let ranks: Vec<usize> = (0..plan.programs.len()).filter_map(first_of).collect();
        Self {
            flops: Flops(ranks.iter().map(|&rank| plan.flops(entry, rank).0).fold(0.0, f64::max)),
            peak: plan.programs.iter().map(|program| program.arena).max().unwrap_or_default(),
            sent: plan.most_sent(entry),
        }
    }

    /// The time, memory and traffic of one call of every entry.
    fn totals(plan: &Plan) -> (Seconds, Bytes, Bytes) {
        let entries = plan.entries.iter().enumerate().map(|(number, entry)| (entry.predicted, Self::of(plan, number)));
        entries
            .fold(Default::default(), |(time, _, sent), (own, figures)| (time + own, figures.peak, sent + figures.sent))
    }
}

/// Gathers things that are alike, in the order in which each is first seen.
fn alike<T, K: Hash + Eq>(things: impl IntoIterator<Item = T>, key: impl Fn(&T) -> K) -> Vec<Vec<T>> {
    let (mut groups, mut numbers) = (Vec::<Vec<T>>::new(), FxHashMap::default());
    for thing in things {
        let number = *numbers.entry(key(&thing)).or_insert(groups.len());
        groups.resize_with(groups.len().max(number + 1), Vec::new);
        groups[number].push(thing);
    }
    groups
}

/// How the devices share the work.
fn strategy(candidate: &Candidate) -> String {
    match (candidate.strategy.to_string(), &candidate.plan.mesh) {
        (words, _) if words.starts_with("dp=") => words,
        (words, mesh) if mesh.axes.is_empty() => format!("one device {words}").trim_end().into(),
        (words, mesh) => format!("{mesh} {words}").trim_end().into(),
    }
}

fn family_name(candidate: &Candidate) -> &'static str {
    match candidate.family {
        Family::Free => "search",
        Family::DataParallel => "data parallel",
        Family::TensorParallel => "tensor parallel",
    }
}

/// The role of every tensor that the host sees.
fn ports(plan: &Plan) -> impl Iterator<Item = (&'static str, &Port)> {
    let of_entries = plan.entries.iter().flat_map(|entry| {
        let inputs = entry.inputs.iter().map(|port| ("input", port));
        inputs.chain(entry.outputs.iter().map(|port| ("output", port)))
    });
    let role = |kind| if kind == StorageKind::Param { "param" } else { "state" };
    of_entries.chain(plan.storage.iter().map(move |stored| (role(stored.kind), &stored.port)))
}

/// `name`, or for several tensors whose names differ only in their numbers, such as `blocks.*.up (12)`.
fn family(name: &str, count: usize) -> String {
    if count > 1 { format!("{} ({count})", tg_ir::spelling::stem(name)) } else { name.into() }
}

/// The shape of a shard, with the least and the greatest size where devices differ, as in `[3-4, 8]`.
fn local_shape(ty: &TensorType, layout: &Layout, mesh: &Mesh) -> String {
    let size = |(dim, &size): (usize, &u64)| {
        let cuts = layout.splits(dim);
        let ranks = mesh.group(0, &cuts.iter().map(|cut| cut.0).collect::<Vec<_>>());
        let lengths = ranks.into_iter().map(|rank| tg_ir::layout::held_by(mesh, rank, size, &cuts).len());
        let (least, most) = lengths.fold((u64::MAX, 0), |(least, most), length| (least.min(length), most.max(length)));
        if least == most { most.to_string() } else { format!("{least}-{most}") }
    };
    format!("[{}]", ty.shape.iter().enumerate().map(size).collect::<Vec<_>>().join(", "))
}

fn percent(part: f64, whole: f64) -> String {
    format!("{:.0}%", if whole > 0.0 { 100.0 * part / whole } else { 0.0 })
}

/// The first few of `items`, and a count of the rest.
pub fn some_of<T: ToString>(items: impl IntoIterator<Item = T>, most: usize) -> String {
    let mut items = items.into_iter();
    let first = items.by_ref().take(most).map(|item| item.to_string()).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}

fn layout(plan: &Plan, port: &Port) -> String {
    text::layout(&port.layout, &port.ty.shape, &plan.mesh)
}

/// `text` with each long list of a cut's sets shortened to its beginning.
fn abridged(text: &str) -> String {
    let shorten = |piece: &str| match piece.rsplit_once('{') {
        Some((before, sets)) if sets.len() > LONGEST_CUT && sets.contains("..") => {
            format!("{before}{{{}, …}}", sets.split([',', '+']).next().unwrap_or_default().trim())
        }
        _ => piece.into(),
    };
    text.split_inclusive('}').map(shorten).collect()
}
