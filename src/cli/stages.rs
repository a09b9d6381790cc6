//! The passes that `tg inspect` and `tg opt` can stop after, and the text after each.
//!
//! Up to `partition` the text is the module. The later passes decide nothing that the partitioned module, the topology
//! and the flags do not, so their text is a listing and then that module, which is the part that is read back.

use crate::Topology;
use imara_diff::{Algorithm, Diff, InternedInput};
use tg_ir::module::Module;
use tg_ir::text::{self, TextError};
use tg_passes::communicate::Tactics;
use tg_passes::{dump, lower};

/// The line between a listing and its module begins so, and ends with the listing's checksum.
const SEAM: &str = "// The listing above follows from the module below, which is what `tg opt` reads. Checksum ";
/// The unchanged lines that a diff shows on each side of a change.
const CONTEXT: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Pass {
    /// The graph as the source gives it
    Parse,
    /// Constants folded, duplicates merged, views cancelled
    Simplify,
    /// A layout on every value, and the changes between them
    Partition,
    /// Each device's graph, with its exchanges
    Communicate,
    /// Each device's kernels, on numbered buffers
    Fuse,
    /// With each kernel's configuration
    Select,
    /// With streams and events
    Schedule,
    /// The plan, with addresses
    Allocate,
}
impl std::fmt::Display for Pass {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// What the listings after `partition` depend on, besides the module.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub topology: &'a Topology,
    pub tactics: Tactics,
    /// Keeps to the program of one device.
    pub rank: Option<usize>,
}

/// An editor may change line ends and trailing space.
fn checksum(listing: &str) -> String {
    let bytes = listing.split_whitespace().flat_map(|word| word.bytes().chain([b' ']));
    format!("{:016x}", bytes.fold(0, |sum, byte| tg_ir::op::split_mix(sum, byte.into())))
}

impl Pass {
    /// What this pass makes. For `partition` and later passes, `module` is partitioned.
    pub fn listing(self, module: &Module, view: View<'_>) -> String {
        let View { topology, tactics, rank } = view;
        let graphs = || lower::DeviceGraphs::new(module, topology, tactics);
        match self {
            Self::Parse | Self::Simplify | Self::Partition => text::print(module),
            Self::Communicate => dump::graphs(&graphs(), rank),
            Self::Fuse => dump::tasks(&graphs(), topology, rank, dump::Detail::Kernels),
            Self::Select => dump::tasks(&graphs(), topology, rank, dump::Detail::Configurations),
            Self::Schedule => dump::tasks(&graphs(), topology, rank, dump::Detail::Streams),
            Self::Allocate => lower::lower(module, topology, tactics).listing(rank),
        }
    }

    /// The listing, in a form that goes back into `tg opt`.
    pub fn text(self, module: &Module, view: View<'_>) -> String {
        let listing = self.listing(module, view);
        if self <= Self::Partition {
            listing
        } else {
            format!("{listing}\n{SEAM}{}\n{}", checksum(&listing), text::print(module))
        }
    }
}

/// The text after a pass, without the module that follows a listing.
pub fn listing_in(text: &str) -> &str {
    text.split_once(&format!("\n{SEAM}")).map_or(text, |(listing, _)| listing)
}

/// The module in the text after any pass. A listing that was edited is refused, since the edit would have no effect.
pub fn parse(file: &str, text: &str) -> Result<Module, TextError> {
    let Some((listing, rest)) = text.split_once(&format!("\n{SEAM}")) else { return text::parse(file, text) };
    let lines = listing.matches('\n').count() + 1;
    if !rest.starts_with(&checksum(listing)) {
        let message = "the listing above this line was edited, but only the module below it is read: edit that instead";
        return Err(TextError { file: file.into(), line: lines as u32 + 1, message: message.into() });
    }
    text::parse(file, &format!("{}//{rest}", "\n".repeat(lines)))
}

/// A line without the numbers of its values, which all shift when one value is added or dropped.
fn unnumbered(line: &str) -> String {
    let mut is_label = false;
    let keeps = |c: &char| {
        is_label = *c == '%' || is_label && c.is_ascii_digit();
        !is_label
    };
    line.chars().filter(keeps).collect()
}

/// What differs between two texts, as in a unified diff. Unchanged lines are shown as they are afterwards.
pub fn diff(passes: [Pass; 2], texts: [&str; 2]) -> String {
    let [before, after] = texts.map(|text| text.lines().collect::<Vec<_>>());
    let mut input = InternedInput::default();
    input.update_before(before.iter().copied().map(unnumbered));
    input.update_after(after.iter().copied().map(unnumbered));
    let ranges =
        |hunk: imara_diff::Hunk| [hunk.before, hunk.after].map(|range| range.start as usize..range.end as usize);
    let hunks: Vec<_> = Diff::compute(Algorithm::Myers, &input).hunks().map(ranges).collect();
    let marked = |mark: char, lines: &[&str]| lines.iter().map(|line| format!("{mark}{line}\n")).collect::<String>();
    let mut text = format!("--- after {}\n+++ after {}\n", passes[0], passes[1]);
    for near in hunks.chunk_by(|a, b| b[1].start - a[1].end <= 2 * CONTEXT) {
        let ([first, last], lead) = ([&near[0], &near[near.len() - 1]], CONTEXT.min(near[0][1].start));
        let trail = CONTEXT.min(after.len() - last[1].end);
        let [old, new] = [0, 1].map(|side| {
            format!("{},{}", first[side].start - lead + 1, last[side].end - first[side].start + lead + trail)
        });
        text += &format!("@@ -{old} +{new} @@\n");
        let mut shown = first[1].start - lead;
        for [removed, added] in near {
            text += &[(' ', &after[shown..added.start]), ('-', &before[removed.clone()]), ('+', &after[added.clone()])]
                .map(|(mark, lines)| marked(mark, lines))
                .concat();
            shown = added.end;
        }
        text += &marked(' ', &after[shown..shown + trail]);
    }
    if hunks.is_empty() { format!("{} changes nothing.\n", passes[1]) } else { text }
}
