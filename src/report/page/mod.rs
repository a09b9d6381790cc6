//! `--html`: the report as one page that needs no network.
//!
//! This folder works out the page's data, whose shape `web/src/types.js` describes; the code in `web/src/` draws it. What
//! grows with the model or the cluster is folded or merged here, so the page stays small. Users' text reaches the page
//! only as JSON strings, which the code only ever sets as text.

mod graph;
mod lanes;
mod machines;
mod repeats;
mod stages;
mod tensors;

use super::collectives::{self, Group, Timings};
use super::conflict::Tracer;
use super::course::Course;
use super::explain::costliest;
use super::memory::Usage;
use super::source::Source;
use super::{Figures, alike, family_name, json};
use crate::{Error, Model, Planned};
use serde_json::{Value, json};
use std::cell::RefCell;
use std::collections::BTreeMap;
use tg_ir::graph::Origin;
use tg_ir::module::StorageKind;
use tg_ir::units::{Bytes, Seconds};
use tg_passes::partition::Candidate;
use tg_runtime::profile::Profile;

macro_rules! modules {
    ($($name:literal)*) => { [$(($name, include_str!(concat!("../../../web/src/", $name, ".js")))),*] };
}

const MODULES: &[(&str, &str)] = &modules!(
    "details" "devices" "dom" "graph" "main" "memory" "selection" "shards" "source" "summary" "timeline" "topology" "units"
);
const STYLE: &str = include_str!("../../../web/src/style.css");
const FRAME: &str = include_str!("../../../web/src/page.html");

/// A curve of memory has at most this many steps, and its peak this many parts.
const MOST_LEVELS: f64 = 600.0;
const MOST_HOLDINGS: usize = 40;

/// What every part of the page's data draws on.
struct Page<'a> {
    model: &'a Model,
    planned: &'a Planned,
    profile: Option<&'a Profile>,
    tracer: Tracer<'a>,
    groups: Vec<Group<'a>>,
    /// For each collective, the number of its group.
    group_of: Vec<usize>,
    /// The lines, or nodes of an ONNX model, that the data mention, each with its number. A selection is one of these.
    sites: RefCell<BTreeMap<Origin, usize>>,
}

/// The whole page.
pub fn html(model: &Model, planned: &Planned, source: &Source, profile: Option<&Profile>) -> Result<String, Error> {
    let (simplified, groups) = (model.simplified()?, collectives::groups(planned.outline()));
    let mut group_of = vec![0; planned.outline().collectives.len()];
    for (number, group) in groups.iter().enumerate() {
        group.ids.iter().for_each(|id| group_of[id.index()] = number);
    }
    let tracer = Tracer::new(&simplified, &planned.found.best.module);
    let data = Page { model, planned, profile, tracer, groups, group_of, sites: RefCell::default() }.data(source);
    // A module in a data URL has no folder for its imports to be relative to, so the import map names them all.
    let module = |&(name, code): &(&str, &str)| {
        let code = code.replace("from \"./", "from \"").replace('%', "%25").replace('#', "%23").replace('\n', "%0A");
        (format!("{name}.js"), json!(format!("data:text/javascript;charset=utf-8,{code}")))
    };
    let imports = json!({ "imports": Value::Object(MODULES.iter().map(module).collect()) });
    let frame = FRAME.replacen("/* style */", STYLE, 1).replacen("\"modules\"", &in_script(&imports), 1);
    let (before, after) = frame.rsplit_once("\"data\"").expect("the frame has a place for the data");
    Ok([before, &in_script(&data), after].concat())
}

/// JSON in which nothing can end the script element that holds it.
fn in_script(value: &Value) -> String {
    value.to_string().replace('<', "\\u003c")
}

impl Page<'_> {
    fn site(&self, origin: Origin) -> usize {
        let mut sites = self.sites.borrow_mut();
        let unused = sites.len();
        *sites.entry(origin).or_insert(unused)
    }

    fn data(&self, source: &Source) -> Value {
        let (plan, found) = (self.planned.outline(), &self.planned.found);
        let courses: Vec<Course<'_>> = (0..plan.entries.len()).map(|entry| Course::of(self.planned, entry)).collect();
        let timings: Vec<Timings> = courses.iter().map(|course| Timings::new(plan, course)).collect();
        let collectives: Value =
            self.groups.iter().map(|group| self.collective(group, &timings[group.first.entry])).collect();
        let (entries, tensors): (Value, _) =
            (courses.iter().map(|course| self.entry(course)).collect(), self.tensors());
        let candidate = |candidate: &Candidate| {
            let (time, peak, sent) = Figures::totals(&candidate.plan);
            let (kind, strategy) = (family_name(candidate), super::strategy(candidate));
            json!({ "kind": kind, "strategy": strategy, "time": time, "peak": peak, "sent": sent, "fits": candidate.fits })
        };
        let mut sites: Vec<(Origin, usize)> = self.sites.take().into_iter().collect();
        sites.sort_by_key(|site| site.1);
        let site = |&(origin, _): &(Origin, usize)| {
            let line = (origin.file.index() == 0 && (1..=source.lines.len()).contains(&(origin.line as usize)))
                .then_some(origin.line);
            let is_plain = origin.file.index() == 0 || origin.node(&plan.files).is_some();
            json!({ "name": if is_plain { origin.brief(&plan.files) } else { origin.locate(&plan.files) }, "line": line })
        };
        let machines = plan.mesh.devices.iter().map(|&device| self.planned.topology.locate(device).machine);
        json!({
            "model": plan.files.first().map(|file| tg_ir::spelling::printable(file)),
            "headline": self.planned.headline(),
            "basis": plan.basis,
            "mesh": json::mesh(plan),
            "devices": plan.mesh.devices,
            "machines": machines.collect::<Value>(),
            "source": source.lines,
            "sites": sites.iter().map(site).collect::<Value>(),
            "candidates": std::iter::once(&found.best).chain(&found.others).map(candidate).collect::<Value>(),
            "collectives": collectives,
            "tensors": tensors.0,
            "cuts": tensors.1,
            "entries": entries,
        })
    }

    fn collective(&self, group: &Group<'_>, timings: &Timings) -> Value {
        let (plan, own, timing) = (self.planned.outline(), group.first, timings.total(&group.ids));
        let demands = self
            .tracer
            .conflict(own)
            .into_iter()
            .flat_map(|each| [each.made, each.needed])
            .map(|demand| demand.pins.iter().fold(demand.text, |text, pin| format!("{text}, near {}", pin.text)));
        json!({
            "id": group.ids[0].to_string(), "entry": own.entry, "site": self.site(own.origin), "title": group.title(plan),
            "axes": own.axes, "time": timing.time, "exposed": timing.exposed, "reason": group.reason(),
            "demands": demands.collect::<Value>(), "algorithm": collectives::algorithm(own),
            "links": collectives::links(plan, &self.planned.topology, own),
        })
    }

    fn entry(&self, course: &Course<'_>) -> Value {
        let (plan, entry) = (self.planned.outline(), course.entry);
        let Figures { flops, peak, sent } = Figures::of(plan, entry);
        let decisions = costliest(self.planned, &self.tracer, course).into_iter().map(|each| {
            let collective = each.collective.map(|id| self.group_of[id.index()]);
            json!({ "site": self.site(each.origin), "collective": collective, "time": each.time, "sentences": each.sentences })
        });
        let computing = course.computing().into_iter().map(|(origin, time)| json!([self.site(origin), time]));
        let mut ranks: Vec<usize> =
            alike(course.ranks(), |&rank| plan.ranks[rank].program).iter().map(|same| same[0]).collect();
        ranks.sort_by_key(|&rank| std::cmp::Reverse(plan.program(rank).arena));
        let usages: Vec<Usage<'_>> =
            ranks.iter().take(lanes::MOST_DEVICES).map(|&rank| Usage::of(plan, course, rank)).collect();
        json!({
            "name": plan.entries[entry].name, "time": plan.entries[entry].predicted, "flops": flops, "peak": peak, "sent": sent,
            "waiting": course.simulation.exposed_communication,
            "decisions": decisions.collect::<Value>(),
            "computing": computing.collect::<Value>(),
            "timeline": self.timeline(course),
            "memory": usages.iter().map(|usage| self.memory(course, usage)).collect::<Value>(),
            "graphs": self.graphs(course, &usages[0]),
            "machines": self.machines(course),
        })
    }

    fn memory(&self, course: &Course<'_>, usage: &Usage<'_>) -> Value {
        let slot = |level: &(Seconds, Bytes)| (level.0.0 / course.simulation.time.0 * MOST_LEVELS) as u64;
        // Of the levels within one slot the highest is kept, and then the last, which lasts until the next slot that has any.
        let all = usage.levels();
        let levels = all.chunk_by(|a, b| slot(a) == slot(b)).flat_map(|near| {
            let (highest, last) = (near.iter().map(|level| level.1).max().unwrap_or_default(), near[near.len() - 1]);
            std::iter::once((near[0].0, highest)).chain((last.1 != highest).then_some(last))
        });
        let peak = usage.peak();
        let holdings = usage.holdings(peak).into_iter().take(MOST_HOLDINGS).map(|each| {
            json!({ "what": self.planned.describe(course.entry, &each), "site": each.origin.map(|at| self.site(at)), "bytes": each.bytes })
        });
        json!({
            "rank": usage.rank, "arena": usage.arena(), "limit": self.planned.limit(usage.rank), "peak": peak,
            "params": usage.stored(StorageKind::Param), "state": usage.stored(StorageKind::State),
            "levels": levels.map(|(time, bytes)| json!([time, bytes])).collect::<Value>(),
            "holdings": holdings.collect::<Value>(),
        })
    }
}
