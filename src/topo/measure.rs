//! `tg topo detect --measure`: fits a machine's figures to the times of small programs that tg itself compiles.
//!
//! Each probe is dominated by one figure, which is scaled until the simulator predicts the probe's measured time. So the
//! figures describe tg's own kernels and runtime, and need no formula of their own.

use super::Error;
use crate::runtime::{Random, Session};
use crate::{DeviceId, Model, ModelOptions, Planned, SearchOptions};
use std::time::{Duration, Instant};
use tg_ir::plan::Plan;
use tg_ir::units::Seconds;
use tg_passes::simulate::simulate;
use tg_topology::{Basis, Device, LinkKind, Machine, Processor, Topology};

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// A figure that would have to move further than this from its first guess, either way, is not what limits its probe.
const MOST_CHANGE: f64 = 32.0;

/// Each probe depends a little on the other figures, so all are fitted this many times in turn.
const ROUNDS: usize = 4;

/// A figure of the cost model that a probe isolates.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Figure {
    Launch,
    Matmul,
    TensorMatmul,
    Elementwise,
    Cache,
    Memory,
    Exchange,
    Link(LinkKind),
}

impl Figure {
    fn name(self) -> &'static str {
        match self {
            Self::Launch => "launches",
            Self::Matmul => "f32 matmuls",
            Self::TensorMatmul => "tensor cores",
            Self::Elementwise => "elementwise arithmetic",
            Self::Cache => "the cache",
            Self::Memory => "memory",
            Self::Exchange => "small exchanges",
            Self::Link(_) => "links",
        }
    }

    /// A program in which each of `count` such devices does the same work. Its results go to state, so that no time is
    /// spent on passing them.
    fn program(self, device: &Device, count: usize) -> String {
        let on_gpu = matches!(device.processor, Processor::Cuda { .. });
        // The elements of f32 that stay in a CPU's cache with room to spare, and those that do not on any device.
        let hot = if on_gpu { 1 << 24 } else { (device.speeds.cache_bytes.0 / 64).max(1 << 10) };
        let cold = device.speeds.cache_bytes.0.max((256 << 20) / count as u64 / 4).min(device.memory.0 / 16);
        let (side, rows) = if on_gpu { (4096, 4096) } else { (768, 256) };
        let product = |dtype| {
            format!(
                "param a: {dtype}[N, {rows}, {side}] on S; param b: {dtype}[N, {side}, {side}] on S; state c: {dtype}[N, {rows}, {side}] on S;"
            )
        };
        let flat = |length| format!("param a: f32[N, 1, {length}] on S; state c: f32[N, 1, {length}] on S;");
        let (declarations, body) = match self {
            Self::Launch => (
                "param b: f32[N, 8, 8] on S; state c: f32[N, 8, 8] on S;".into(),
                "for i in 0..64 { c = abs(c @ b) on S; }",
            ),
            Self::Matmul => (product("f32"), "c = a @ b;"),
            Self::TensorMatmul => (product("f16"), "c = a @ b;"),
            Self::Elementwise if on_gpu => (flat(hot), "let mut h = a; for i in 0..16 { h = gelu(h + 0.25); } c = h;"),
            // A CPU would wait for each link of a long chain, which it seldom does in a model.
            Self::Elementwise => (flat(hot), "c = gelu(a) + gelu(a + 0.25) + gelu(a + 0.5) + gelu(a + 0.75);"),
            Self::Cache => (flat(hot), "c = a + 1.0;"),
            Self::Memory if on_gpu => (flat(cold), "c = a + 1.0;"),
            // What a CPU fetches from memory is mostly weights, which it only reads.
            Self::Memory => {
                let depth = cold.div_ceil(1024);
                (
                    format!(
                        "param a: f32[N, 1, {depth}] on S; param b: f32[N, {depth}, 1024] on S; state c: f32[N, 1, 1024] on S;"
                    ),
                    "c = a @ b;",
                )
            }
            Self::Exchange => (
                "state c: f32[N, N, 8] on S;".into(),
                "for i in 0..16 { c = abs(c + 1.0) on [_, each, _]; c = abs(c - 1.0) on S; }",
            ),
            Self::Link(_) => (
                format!(
                    "state c: f32[N, 1, {0}] on S; state whole: f32[N, 1, {0}] on [_, _, _];",
                    hot.div_ceil(count as u64)
                ),
                "c = c + 1.0; whole = c;",
            ),
        };
        let text = format!("mesh {{ each: N }} {declarations} entry main() {{ {body} }}");
        format!("const N = {count}; {}", text.replace(" on S", " on [each, _, _]"))
    }

    /// Makes this figure of every device of `kind`, or of every such link, `factor` times as fast.
    fn scale(self, machine: &mut Machine, kind: &str, factor: f64) {
        for Device { speeds, fitted: tuning, .. } in
            machine.devices_mut().iter_mut().filter(|device| device.kind == kind)
        {
            match self {
                Self::Launch => tuning.launch.0 /= factor,
                Self::Matmul => speeds.f32.0 *= factor,
                Self::TensorMatmul => speeds.tensor = speeds.tensor.map(|rate| rate * factor),
                Self::Elementwise => {
                    tuning.elementwise_efficiency = (tuning.elementwise_efficiency * factor).clamp(1e-4, 1.0)
                }
                Self::Cache => speeds.cache.0 *= factor,
                Self::Memory => speeds.memory.0 *= factor,
                Self::Exchange => tuning.exchange_launch.0 /= factor,
                Self::Link(_) => {}
            }
        }
        for link in machine.links_mut().filter(|link| self == Self::Link(link.kind)) {
            (link.bandwidth, link.efficiency) = (link.sustained() * factor, 1.0);
        }
    }
}

/// The figures to measure, each with the devices that run its probe. CPU devices all run at once, since they compete
/// for memory. One GPU stands for its kind, and one pair for each kind of link.
fn probes(topology: &Topology) -> Vec<(Figure, Vec<DeviceId>)> {
    use Figure::*;
    let all: Vec<DeviceId> = topology.device_ids().collect();
    let on_cpus = matches!(topology.device(all[0]).processor, Processor::Cpu { .. });
    let mut probes = Vec::new();
    for &id in &all {
        if all[..id.index()].iter().all(|&other| topology.device(other).kind != topology.device(id).kind) {
            let (own, team) = if on_cpus { (Cache, all.clone()) } else { (TensorMatmul, vec![id]) };
            probes.extend([Launch, Matmul, own, Memory, Elementwise].map(|figure| (figure, team.clone())));
        }
    }
    for (a, b) in all.iter().flat_map(|&b| all[..b.index()].iter().map(move |&a| (a, b))) {
        let team = || if on_cpus { all.clone() } else { vec![a, b] };
        for figure in std::iter::once(Exchange).chain(topology.path(a, b).bottleneck.map(Link)) {
            if probes.iter().all(|(known, _)| *known != figure) {
                probes.push((figure, team()));
            }
        }
    }
    probes
}

/// `machine` with the figures that explain the times that `time` gives for the probes.
pub(super) fn calibrate(
    mut machine: Machine,
    time: &mut dyn FnMut(&'static str, &Planned) -> Result<Seconds, Failure>,
) -> Result<Machine, Error> {
    let guess = Topology::new("probe", vec![(machine.clone(), 1)])?;
    let mut timed = Vec::new();
    for (figure, team) in probes(&guess) {
        let device = guess.device(team[0]);
        let mut attempt = || -> Result<(Plan, Seconds), Failure> {
            let model = Model::parse("probe.tg", &figure.program(device, team.len()), &ModelOptions::default())?;
            let planned = model.plan(&guess, &SearchOptions { devices: Some(team.clone()), ..Default::default() })?;
            Ok((planned.outline().clone(), time(figure.name(), &planned)?))
        };
        let (plan, measured) = attempt().map_err(|source| Error::Measure { what: figure.name(), source })?;
        timed.push((figure, &device.kind, plan, measured, 1.0));
    }
    for _ in 0..ROUNDS {
        for (figure, kind, plan, measured, so_far) in &mut timed {
            let (mut slow, mut fast) = (1.0 / MOST_CHANGE / *so_far, MOST_CHANGE / *so_far);
            while fast > 1.002 * slow {
                let (mut trial, factor) = (machine.clone(), f64::sqrt(slow * fast));
                figure.scale(&mut trial, kind, factor);
                let predicted = simulate(plan, 0, &Topology::new("probe", vec![(trial, 1)])?).time;
                *(if predicted > *measured { &mut slow } else { &mut fast }) = factor;
            }
            let factor = if (slow * *so_far).ln().abs() < 0.99 * MOST_CHANGE.ln() { slow } else { 1.0 / *so_far };
            figure.scale(&mut machine, kind, factor);
            *so_far *= factor;
        }
    }
    machine.devices_mut().iter_mut().for_each(|device| device.basis = Basis::Measured);
    Ok(machine)
}

/// The median time of a call, as `tg bench` would give it.
pub(super) fn run(what: &'static str, planned: &Planned) -> Result<Seconds, Failure> {
    const LEAST_CALLS: usize = 9;
    const DURATION: Duration = Duration::from_millis(400);
    eprintln!("measuring {what}");
    let mut session = Session::load(planned.compile()?, &Random::weights(0), &Default::default())?;
    let mut call = session.prepare("main", &Random::inputs(0))?;
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < LEAST_CALLS || start.elapsed() < DURATION {
        let before = Instant::now();
        session.run(&mut call)?;
        times.push(before.elapsed());
    }
    times.sort_unstable();
    let median = times[times.len() / 2];
    if median > 2 * times[0] {
        eprintln!("warning: a typical call took over twice as long as the fastest; is the machine busy?");
    }
    Ok(Seconds(median.as_secs_f64()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use tg_ir::units::Bytes;
    use tg_topology::HostCpu;

    /// Times the probes in the simulator, on a machine whose figures are off by known factors, and expects them back.
    fn check_recovery(guess: Machine) {
        let topology = |machine: &Machine| Topology::new("test", vec![(machine.clone(), 1)]).unwrap();
        let mut real = guess.clone();
        for ((figure, _), factor) in probes(&topology(&guess)).into_iter().zip([0.6, 1.3, 0.8].into_iter().cycle()) {
            figure.scale(&mut real, &guess.devices()[0].kind, factor);
        }
        let real = topology(&real);
        let fitted = calibrate(guess, &mut |_, planned| Ok(simulate(planned.outline(), 0, &real).time)).unwrap();
        let figures = |topology: &Topology| {
            let Device { speeds, fitted: tuning, .. } = topology.device(DeviceId(0));
            let links = topology.device_ids().skip(1).map(|to| topology.path(DeviceId(0), to).sustained.0);
            let rates = [speeds.f32.0, speeds.tensor.map_or(1.0, |rate| rate.0), speeds.cache.0, speeds.memory.0];
            let others = [tuning.launch.0, tuning.exchange_launch.0, tuning.elementwise_efficiency];
            links.chain(rates).chain(others).collect::<Vec<_>>()
        };
        let (got, expected) = (figures(&topology(&fitted)), figures(&real));
        assert!(got.iter().zip(&expected).all(|(a, b)| (a / b - 1.0).abs() < 0.03), "{got:?} is not {expected:?}");
        assert_eq!(fitted.devices()[0].basis, Basis::Measured);
    }

    #[test]
    fn the_probes_determine_the_figures_of_cpu_devices() {
        check_recovery(HostCpu::typical(8, 32, Bytes(64 << 30)).machine(1));
        check_recovery(HostCpu::typical(6, 64, Bytes(64 << 30)).machine(3));
    }

    #[test]
    fn the_probes_determine_the_figures_of_gpus_and_both_their_links() {
        check_recovery(super::super::load("examples/topologies/bridged-pairs.toml", None).unwrap().machine(0).clone());
    }
}
