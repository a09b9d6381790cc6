//! `tg inspect`.

use super::flags::{CompileFlags, ConstantInputs};
use super::stages::{self, Pass, View};
use super::{Failure, Outcome, compiled, print, usage, write};
use crate::report::explain::Explainer;
use crate::report::source::Source;
use crate::report::table::Table;
use crate::{Model, Planned, Topology};
use clap::ValueEnum;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use tg_backends::Listing;
use tg_ir::ids::KernelId;
use tg_ir::layout::Mesh;
use tg_ir::module::Module;
use tg_ir::plan::{Launch, Plan};
use tg_ir::text;
use tg_ir::units::{Bytes, Seconds};
use tg_runtime::cli::{Guard, guard_plan};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Emit {
    /// The text after the pass
    Ir,
    /// The graph for Graphviz, up to `partition`
    Dot,
    /// The e-graph of each axis of the chosen mesh, or with --value the part around one value
    Egraph,
    /// Each kernel's optimised LLVM IR
    Llvm,
    /// Each GPU kernel's PTX
    Ptx,
    /// Each kernel's assembly
    Asm,
}

#[derive(clap::Args)]
pub struct Inspect {
    /// A .tg or .onnx model, or a .tgp plan
    file: PathBuf,
    /// The pass to stop after [default: partition, or allocate with --device]
    #[arg(long, value_name = "PASS")]
    after: Option<Pass>,
    /// Write a numbered file after every pass, and print the time that each took and the size of its text
    #[arg(long, requires = "output", conflicts_with = "after")]
    all: bool,
    /// Show what the pass changed
    #[arg(long)]
    diff: bool,
    /// Show only the program and the kernels of this device
    #[arg(long, value_name = "N")]
    device: Option<u32>,
    /// For --emit egraph: a name or FILE:LINE, whose ways are then priced
    #[arg(long, value_name = "NAME")]
    value: Option<String>,
    /// What to show
    #[arg(long, value_name = "KIND", value_delimiter = ',', default_value = "ir")]
    emit: Vec<Emit>,
    /// Write a file for each into this folder, instead of to standard output
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// Keep only this entry; may be repeated [default: all]
    #[arg(long = "entry", value_name = "NAME", value_delimiter = ',')]
    entries: Vec<String>,
    #[command(flatten, next_help_heading = "For a model")]
    flags: CompileFlags,
    #[command(flatten)]
    constants: ConstantInputs,
}

/// The name and text of each file.
type Files = Vec<(String, String)>;

fn code(plan: &Plan, emit: Emit, rank: Option<usize>) -> Outcome<Files> {
    let mut files = Files::new();
    for number in plan.kernels_of(rank) {
        let kernel = &plan.kernels[number];
        let (listing, extension) = match (emit, kernel.launch) {
            (Emit::Llvm, _) => (Listing::Llvm, "ll"),
            (_, Launch::Cuda { .. }) => (Listing::Assembly, "ptx"),
            (Emit::Ptx, Launch::Cpu { .. }) => {
                return usage("only GPUs have PTX: name some with -t, or use --emit asm");
            }
            (_, Launch::Cpu { .. }) => (Listing::Assembly, "s"),
        };
        files.push((
            format!("{}.{extension}", kernel.name),
            tg_backends::listing(plan, KernelId::new(number), listing)?,
        ));
    }
    Ok(files)
}

/// A model after the passes that were needed, with the time that each of those took.
struct Stages {
    model: Model,
    simplified: Module,
    planned: Option<Planned>,
    topology: Topology,
    times: Vec<Duration>,
}

impl Stages {
    fn module(&self, after: Pass) -> &Module {
        match (after, &self.planned) {
            (Pass::Parse, _) => &self.model.module,
            (Pass::Simplify, _) | (_, None) => &self.simplified,
            (_, Some(planned)) => &planned.found.best.module,
        }
    }
}

fn timed<T>(times: &mut Vec<Duration>, pass: impl FnOnce() -> T) -> T {
    let (start, result) = (Instant::now(), pass());
    times.push(start.elapsed());
    result
}

impl Inspect {
    pub fn run(&self) -> Outcome {
        if self.value.is_some() && !self.emit.contains(&Emit::Egraph) {
            return usage("--value goes with --emit egraph");
        }
        let mut guard = Guard::default();
        let (files, summary) = match compiled(&self.file, &self.flags)? {
            Some(plan) => {
                guard_plan(&mut guard, &self.file)?;
                (self.of_plan(&plan)?, String::new())
            }
            None => self.of_model(&mut guard)?,
        };
        let Some(folder) = &self.output else { return files.iter().try_for_each(|(_, text)| print(text)) };
        // The names of the files come of the work, so they are known only now. A kind that is asked for twice is one file.
        let files: BTreeMap<PathBuf, String> =
            files.into_iter().map(|(name, text)| (folder.join(name), text)).collect();
        files.keys().try_for_each(|path| guard.writes_with_folder("-o", path))?;
        std::fs::create_dir_all(folder)
            .map_err(|cause| Failure::Check(format!("cannot make the folder {folder:?}: {cause}")))?;
        files.iter().try_for_each(|(path, text)| write(path, text.as_bytes()))?;
        print(&summary)
    }

    /// The rank of the device that was asked for.
    fn rank(&self, mesh: &Mesh) -> Outcome<Option<usize>> {
        let rank = |number: u32| {
            let used = crate::report::some_of(mesh.devices.iter().map(|device| device.0), 16);
            let rank = mesh.devices.iter().position(|device| device.0 == number);
            rank.ok_or_else(|| Failure::Check(format!("the plan does not use device {number}; it uses {used}")))
        };
        self.device.map(rank).transpose()
    }

    fn of_plan(&self, plan: &Plan) -> Outcome<Files> {
        let needs_graph =
            self.all || self.diff || self.emit.iter().any(|emit| matches!(emit, Emit::Dot | Emit::Egraph));
        if needs_graph || !self.entries.is_empty() || self.after.is_some_and(|pass| pass != Pass::Allocate) {
            return usage("a plan holds only the result of the last pass: inspect its model for anything earlier");
        }
        let rank = self.rank(&plan.mesh)?;
        let files = |&emit| {
            if emit == Emit::Ir { Ok(vec![("plan.txt".into(), plan.listing(rank))]) } else { code(plan, emit, rank) }
        };
        Ok(self.emit.iter().map(files).collect::<Outcome<Vec<Files>>>()?.concat())
    }

    /// The passes to show the program after.
    fn passes(&self) -> Outcome<Vec<Pass>> {
        let after = self.after.unwrap_or(if self.device.is_some() { Pass::Allocate } else { Pass::Partition });
        match after {
            _ if self.all => Ok(Pass::value_variants().into()),
            Pass::Parse if self.diff => usage("no pass comes before `parse`, so it has no --diff"),
            _ if after > Pass::Partition && self.emit.contains(&Emit::Dot) => {
                usage("there is a graph to draw only after `parse`, `simplify` and `partition`")
            }
            _ if after <= Pass::Partition && self.device.is_some() => {
                usage("devices have programs of their own only from `communicate` on")
            }
            _ => Ok(vec![after]),
        }
    }

    fn stages(&self, last: Pass) -> Outcome<Stages> {
        let (mut times, topology) = (Vec::new(), self.flags.search.topology()?);
        let model = timed(&mut times, || self.flags.model.open(&self.file, &self.entries, &self.constants.inputs))?;
        let simplified = timed(&mut times, || model.simplified())?;
        let needs_plan = last >= Pass::Partition || self.emit.iter().any(|emit| !matches!(emit, Emit::Ir | Emit::Dot));
        let planned = timed(&mut times, || needs_plan.then(|| self.flags.search.plan(&model)).transpose())?;
        if let Some(planned) = planned.as_ref().filter(|_| self.all) {
            times.extend(tg_passes::dump::times(&planned.found.best.module, &topology, planned.found.best.tactics));
        }
        Ok(Stages { model, simplified, planned, topology, times })
    }

    /// The files, and with --all a table of them.
    fn of_model(&self, guard: &mut Guard) -> Outcome<(Files, String)> {
        let passes = self.passes()?;
        let stages = self.stages(passes[passes.len() - 1])?;
        *guard = self.flags.guard(&self.file, &stages.model, &self.constants.inputs)?;
        let rank = stages.planned.as_ref().map_or(Ok(None), |planned| self.rank(&planned.outline().mesh))?;
        let tactics = stages.planned.as_ref().map(|planned| planned.found.best.tactics).unwrap_or_default();
        let view = View { topology: &stages.topology, tactics, rank };
        let (mut files, mut table) = (Files::new(), Table::new("<>>><", &["pass", "time", "lines", "size", "file"]));
        for pass in passes {
            let (name, module) =
                (if self.all { format!("{}-{pass}", pass as usize) } else { pass.to_string() }, stages.module(pass));
            if self.emit.contains(&Emit::Ir) && (self.all || !self.diff) {
                let text = pass.text(module, view);
                if self.all {
                    let (own, time) = (stages::listing_in(&text), Seconds(stages.times[pass as usize].as_secs_f64()));
                    table.row(&[&pass, &time, &own.lines().count(), &Bytes(own.len() as u64), &format!("{name}.ir")]);
                }
                files.push((format!("{name}.ir"), text));
            }
            if let Some(&earlier) = Pass::value_variants().iter().rfind(|&&other| other < pass).filter(|_| self.diff) {
                let [before, after] = [earlier, pass].map(|pass| pass.listing(stages.module(pass), view));
                files.push((format!("{name}.diff"), stages::diff([earlier, pass], [&before, &after])));
            }
            if self.emit.contains(&Emit::Dot) && pass <= Pass::Partition {
                files.push((format!("{name}.dot"), text::dot(module)));
            }
        }
        let options = self.flags.search.options();
        for (&emit, planned) in self.emit.iter().flat_map(|emit| Some(emit).zip(stages.planned.as_ref())) {
            let explainer = Explainer { model: &stages.model, planned, source: &Source::default() };
            files.extend(match (emit, &self.value) {
                (Emit::Ir | Emit::Dot, _) => vec![],
                (Emit::Egraph, Some(value)) => vec![("egraph.txt".into(), explainer.egraph(value, &options)?)],
                (Emit::Egraph, None) => {
                    vec![("egraph.txt".into(), planned.found.best.egraphs(&stages.topology, &options))]
                }
                _ => code(planned.outline(), emit, rank)?,
            });
        }
        let note = "\nTimes are measured. That of partition is the whole search, which runs the later passes on each finalist.\n";
        Ok((files, if table.row_count() > 0 { table.to_string()[1..].to_string() + note } else { String::new() }))
    }
}
