//! `tg opt`.

use super::flags::SearchFlags;
use super::stages::{self, Pass, View};
use super::{Outcome, print, usage, write};
use crate::files::read_text;
use crate::{Error, Model};
use std::path::PathBuf;
use tg_passes::{partition, simplify};
use tg_runtime::cli::Guard;

#[derive(clap::Args)]
pub struct Opt {
    /// Text IR, as `tg inspect` prints it after any pass
    file: PathBuf,
    /// The passes to run, in order; one after `partition` runs those before it too. With none, the IR is only verified
    #[arg(short, long, value_name = "PASS", value_delimiter = ',', alias = "pass")]
    passes: Vec<Pass>,
    #[command(flatten)]
    search: SearchFlags,
    /// Write the result here instead of to standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Opt {
    pub fn run(&self) -> Outcome {
        if !self.passes.is_sorted() {
            return usage("the passes must be in the order in which `tg opt --help` lists them");
        }
        let mut guard = Guard::default();
        guard.reads("the text IR", &self.file)?;
        self.search.guard(&mut guard)?;
        self.output.iter().try_for_each(|file| guard.writes("-o", file))?;
        let mut module = stages::parse(
            &tg_ir::spelling::printable(&self.file.to_string_lossy()),
            &read_text(&self.file, "text IR")?,
        )?;
        let (topology, mut tactics) = (self.search.topology()?, self.search.options().tactics());
        for &pass in &self.passes {
            module.verify()?;
            match (pass, module.placed_mesh()) {
                (Pass::Parse, _) => {}
                (Pass::Simplify, None) => module = simplify::simplify(&module),
                (Pass::Partition, None) => {
                    let best = self.search.plan(&Model::from_module(module))?.found.best;
                    (module, tactics) = (best.module, best.tactics);
                }
                (Pass::Simplify | Pass::Partition, Some(_)) => {
                    return Err(partition::PartitionError::Partitioned.into());
                }
                (_, None) => return usage("the passes after `partition` need a partitioned module"),
                (_, Some(mesh)) => partition::check_devices(&mesh.devices, &topology)?,
            }
        }
        module.verify().map_err(Error::from)?;
        let text =
            self.passes.last().unwrap_or(&Pass::Parse).text(&module, View { topology: &topology, tactics, rank: None });
        self.output.as_ref().map_or_else(|| print(&text), |path| write(path, text.as_bytes()))
    }
}
