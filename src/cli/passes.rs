//! The passes that `tg inspect` and `tg opt` can stop after, and the text after each.
//!
//! Up to `partition` the text is the module. The later passes decide nothing that the partitioned module, the topology
//! and the flags do not, so their text is a listing and then that module, which is the part that is read back.

use crate::Topology;
use tg_ir::module::Module;
use tg_ir::text::{self, TextError};
use tg_passes::communicate::CommunicationOptions;
use tg_passes::{dump, lower};

/// The line between a listing and its module begins so, and ends with the listing's checksum.
const SEPARATOR: &str = "// The listing above follows from the module below, which is what `tg opt` reads. Checksum ";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum CompilerPass {
    /// The graph as the source gives it
    Parse,
    /// Constants folded, duplicates merged, views cancelled
    Simplify,
    /// A layout on every value, and the reshards between them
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

impl std::fmt::Display for CompilerPass {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// What the listings after `partition` depend on, besides the module.
#[derive(Clone, Copy)]
pub struct ListingOptions<'a> {
    pub topology: &'a Topology,
    pub communication: CommunicationOptions,
    /// Keeps to the program of one device.
    pub rank: Option<usize>,
}

/// It ignores white space, since an editor may change line ends and trailing space.
fn checksum(listing: &str) -> String {
    let bytes = listing.split_whitespace().flat_map(|word| word.bytes().chain([b' ']));
    format!("{:016x}", bytes.fold(0, |sum, byte| tg_ir::op::split_mix(sum, byte.into())))
}

impl CompilerPass {
    pub fn previous(self) -> Option<Self> {
        <Self as clap::ValueEnum>::value_variants().iter().copied().rfind(|&pass| pass < self)
    }

    /// What this pass makes. For `partition` and later passes, `module` is partitioned.
    pub fn listing(self, module: &Module, options: ListingOptions<'_>) -> String {
        let ListingOptions { topology, communication, rank } = options;
        let graphs = || lower::DeviceGraphs::new(module, topology, communication);
        match self {
            Self::Parse | Self::Simplify | Self::Partition => text::print(module),
            Self::Communicate => dump::list_device_graphs(&graphs(), rank),
            Self::Fuse => dump::list_tasks(&graphs(), topology, rank, dump::TaskListingDetail::Kernels),
            Self::Select => dump::list_tasks(&graphs(), topology, rank, dump::TaskListingDetail::Configurations),
            Self::Schedule => dump::list_tasks(&graphs(), topology, rank, dump::TaskListingDetail::Streams),
            Self::Allocate => lower::lower(module, topology, communication).listing(rank),
        }
    }

    /// The listing, in a form that goes back into `tg opt`.
    pub fn text(self, module: &Module, options: ListingOptions<'_>) -> String {
        let listing = self.listing(module, options);
        if self <= Self::Partition {
            listing
        } else {
            format!("{listing}\n{SEPARATOR}{}\n{}", checksum(&listing), text::print(module))
        }
    }
}

/// The text after a pass, without the module that follows a listing.
pub fn listing_in(text: &str) -> &str {
    text.split_once(&format!("\n{SEPARATOR}")).map_or(text, |(listing, _)| listing)
}

/// The module in the text after any pass. A listing that was edited is refused, since the edit would have no effect.
pub fn parse(file: &str, text: &str) -> Result<Module, TextError> {
    let Some((listing, rest)) = text.split_once(&format!("\n{SEPARATOR}")) else { return text::parse(file, text) };
    let listing_lines = listing.matches('\n').count() + 1;
    if !rest.starts_with(&checksum(listing)) {
        let message = "the listing above this line was edited, but only the module below it is read: edit that instead";
        return Err(TextError { file: file.into(), line: listing_lines as u32 + 1, message: message.into() });
    }
    // Blank lines take the place of the listing, so that errors have the line numbers of the file.
    text::parse(file, &format!("{}//{rest}", "\n".repeat(listing_lines)))
}
