//! `tg opt`.

use super::flags::SearchFlags;
use super::output::{print, write};
use super::passes::{self, CompilerPass, ListingOptions};
use super::{CommandResult, usage};
use crate::files::read_text;
use crate::{Error, Model};
use std::path::PathBuf;
use tg_ir::spelling::printable;
use tg_passes::{search, simplify};
use tg_runtime::cli::FileGuard;

#[derive(clap::Args)]
pub struct OptCommand {
    /// Text IR, as `tg inspect` prints it after any pass
    file: PathBuf,
    /// The passes to run, in order; one after `partition` runs those before it too. With none, the IR is only verified
    #[arg(short, long, value_name = "PASS", value_delimiter = ',', alias = "pass")]
    passes: Vec<CompilerPass>,
    #[command(flatten)]
    search: SearchFlags,
    /// Write the result here instead of to standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl OptCommand {
    pub fn run(&self) -> CommandResult {
        if !self.passes.is_sorted() {
            return usage("the passes must be in the order in which `tg opt --help` lists them");
        }
        let mut guard = FileGuard::default();
        guard.reads("the text IR", &self.file)?;
        self.search.guard(&mut guard)?;
        if let Some(file) = &self.output {
            guard.writes("-o", file)?;
        }
        let mut module = passes::parse(&printable(&self.file.to_string_lossy()), &read_text(&self.file, "text IR")?)?;
        let topology = self.search.topology()?;
        let mut communication = self.search.options().communication();
        for &pass in &self.passes {
            module.verify()?;
            match (pass, module.placed_mesh()) {
                (CompilerPass::Parse, _) => {}
                (CompilerPass::Simplify, None) => module = simplify::simplify(&module),
                (CompilerPass::Partition, None) => {
                    let best = self.search.plan(&Model::from_module(module))?.found.best;
                    module = best.module;
                    communication = best.communication;
                }
                (CompilerPass::Simplify | CompilerPass::Partition, Some(_)) => {
                    return Err(search::PartitionError::Partitioned.into());
                }
                (_, None) => return usage("the passes after `partition` need a partitioned module"),
                // The later passes leave the module as it is. They run when their listing is made.
                (_, Some(mesh)) => search::check_devices(&mesh.devices, &topology)?,
            }
        }
        module.verify().map_err(Error::from)?;
        let last_pass = self.passes.last().unwrap_or(&CompilerPass::Parse);
        let text = last_pass.text(&module, ListingOptions { topology: &topology, communication, rank: None });
        match &self.output {
            Some(path) => write(path, text.as_bytes()),
            None => print(&text),
        }
    }
}
