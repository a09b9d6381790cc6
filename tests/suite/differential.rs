//! Random programs, partitioned in the chosen way and in random legal ways, against the interpreter.
//!
//! `TG_SEEDS=FIRST..END` runs other programs than the usual ones.

use crate::evaluate_plan::Machine;
use crate::random_program::{Program, generate};
use std::collections::HashSet;
use std::ops::Range;
use tg::runtime::{Options, Plan, Port, Random, Role, Session, Tensor, TensorSource};
use tg::verify::{ReferenceInterpreter, TensorComparison};
use tg::{Model, Planned, SearchOptions, Topology};
use tg_ir::module::StorageKind;
use tg_ir::plan::CollectiveAlgorithm;

pub fn seeds(usual: Range<u64>) -> Range<u64> {
    let given = std::env::var("TG_SEEDS").ok();
    given.and_then(|text| text.split_once("..").map(|(a, b)| a.parse().unwrap()..b.parse().unwrap())).unwrap_or(usual)
}

/// Says which case it was, should a test fail.
struct Case<'a>(u64, &'a Program, &'a SearchOptions);

impl Drop for Case<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("seed {} on {} devices with {:?}\n{}", self.0, self.1.devices, self.2, self.1.source);
        }
    }
}

/// Checks the extraction that the search chooses and `scrambles` random ones, for each seed's program.
fn for_each_plan(seeds: Range<u64>, scrambles: u64, presets: &[&str], check: impl Fn(&Model, &Planned, u64)) {
    let (count, mut kinds, mut communicating) = (seeds.end - seeds.start, HashSet::new(), 0);
    for seed in seeds {
        let program =
            generate(seed, ["f32", "f32", "f32", "f64", "f32", "bf16", "f32", "f16"][seed as usize % 8], None);
        let chosen = SearchOptions { spread: true, ..Default::default() };
        let random = (0..scrambles).map(|number| {
            // Every other random plan has one of the algorithms forced on it.
            let scramble = seed * scrambles + number;
            let collective =
                CollectiveAlgorithm::ALL.get(scramble as usize % (2 * CollectiveAlgorithm::ALL.len() + 1)).copied();
            SearchOptions { scramble: Some(scramble), collective, ..chosen.clone() }
        });
        for options in [chosen.clone()].into_iter().chain(random) {
            let _case = Case(seed, &program, &options);
            let model = Model::parse("random.tg", &program.source, &Default::default()).unwrap();
            let preset = presets[(seed + options.scramble.unwrap_or(0)) as usize / 2 % presets.len()];
            let planned =
                model.plan(&Topology::preset(&format!("{preset}:{}", program.devices)).unwrap(), &options).unwrap();
            assert_eq!(planned.outline().ranks.len(), program.devices);
            kinds.extend(planned.outline().collectives.iter().map(|collective| collective.kind));
            communicating += u64::from(!planned.outline().collectives.is_empty());
            check(&model, &planned, seed);
        }
    }
    assert!(count < 50 || kinds.len() >= 5 && communicating > count, "too little was communicated: {kinds:?}");
}

fn assert_right(comparison: &TensorComparison) {
    assert!(comparison.is_ok(), "{comparison}");
}

/// Every entry twice, so that what the first call stores is used.
fn calls(plan: &Plan) -> impl Iterator<Item = usize> + use<> {
    (0..plan.entries.len()).chain(0..plan.entries.len())
}

#[test]
fn plans_mean_what_their_programs_do() {
    for_each_plan(seeds(0..320), 2, &["cpu", "dgx-a100"], |model, planned, seed| {
        let (plan, data) = (planned.outline(), Random::inputs(seed));
        let tensor = |port: &Port| data.tensor(Role::Inputs, port).unwrap();
        let initial = plan.storage.iter().map(|stored| match stored.kind {
            StorageKind::Param => tensor(&stored.port),
            StorageKind::State => Tensor::zeros(stored.port.ty.clone()),
        });
        let mut machine = Machine::new(plan, &initial.collect::<Vec<_>>());
        let mut reference = ReferenceInterpreter::new(model, plan, &data, None).unwrap();
        for entry in calls(plan) {
            let inputs: Vec<Tensor> = plan.entries[entry].inputs.iter().map(tensor).collect();
            let (expected, got) = (reference.call(entry, &inputs).unwrap(), machine.call(entry, &inputs));
            assert_eq!(expected.len(), got.len());
            for (expected, replicas) in expected.into_iter().zip(got) {
                replicas.iter().for_each(|replica| assert_right(&expected.clone().compare(replica)));
            }
        }
    });
}

#[test]
fn compiled_plans_give_what_the_interpreter_does() {
    for_each_plan(seeds(1000..1060), 1, &["cpu"], |model, planned, seed| {
        let (plan, data) = (Plan::from_bytes(&planned.compile().unwrap().to_bytes()).unwrap(), Random::inputs(seed));
        let mut reference = ReferenceInterpreter::new(model, &plan, &data, None).unwrap();
        let mut session =
            Session::load(plan.clone(), &data, &Options { check_replicas: true, ..Default::default() }).unwrap();
        for entry in calls(&plan) {
            reference.check(&mut session, entry, &data).unwrap().iter().for_each(assert_right);
            // What routed rows send depends on their ids, and `experts.rs` counts that.
            if plan.collectives.iter().all(|collective| collective.routed_rows.is_none()) {
                let planned: Vec<_> = (0..plan.ranks.len()).map(|rank| plan.sent_bytes(entry, rank)).collect();
                assert_eq!(session.sent_bytes(), planned);
            }
        }
    });
}
