//! `tg topo detect --measure`: fits a machine's parameters to the times of microbenchmarks that tg itself compiles.
//!
//! Each microbenchmark is dominated by one parameter, which is scaled until the simulator predicts the measured time. So
//! the parameters describe tg's own kernels and runtime, and need no formula of their own.

use crate::runtime::{Random, Session};
use crate::{DeviceId, Model, ModelOptions, Planned, SearchOptions};
use std::time::{Duration, Instant};
use tg_ir::plan::Plan;
use tg_ir::units::Seconds;
use tg_passes::simulate::simulate;
use tg_topology::{Basis, Device, LinkKind, LoadError, Machine, Processor, Topology};

type AnyError = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug, thiserror::Error, miette::Diagnostic)]
pub enum MeasureError {
    #[error(transparent)]
    #[diagnostic(transparent)]
    Topology(#[from] LoadError),
    #[error("cannot measure {what}")]
    Benchmark { what: &'static str, source: AnyError },
}

/// A parameter that would have to move by a greater factor than this, either way, is not what limits its benchmark.
const MAX_CHANGE: f64 = 32.0;
/// The bisection for a factor stops when its bounds are within this ratio.
const PRECISION: f64 = 1.002;
/// Each benchmark depends a little on the other parameters, so all are fitted this many times in turn.
const ROUNDS: usize = 4;

/// A parameter of the cost model that a microbenchmark isolates.
#[derive(Clone, Copy, Debug, PartialEq)]
enum CostParameter {
    Launch,
    Matmul,
    TensorMatmul,
    Elementwise,
    Cache,
    Memory,
    Exchange,
    Link(LinkKind),
}

/// The source of a microbenchmark. `N` is the count of devices, and `on S` shards the first dimension over them.
struct BenchmarkSource {
    declarations: String,
    body: &'static str,
}

impl BenchmarkSource {
    fn matmul(dtype: &str, rows: u64, depth: u64, columns: u64) -> Self {
        let declarations = format!(
            "param a: {dtype}[N, {rows}, {depth}] on S; param b: {dtype}[N, {depth}, {columns}] on S; \
             state c: {dtype}[N, {rows}, {columns}] on S;"
        );
        Self { declarations, body: "c = a @ b;" }
    }

    fn elementwise(length: u64, body: &'static str) -> Self {
        let declarations = format!("param a: f32[N, 1, {length}] on S; state c: f32[N, 1, {length}] on S;");
        Self { declarations, body }
    }

    fn text(&self, device_count: usize) -> String {
        let Self { declarations, body } = self;
        let text = format!("const N = {device_count}; mesh {{ each: N }} {declarations} entry main() {{ {body} }}");
        text.replace(" on S", " on [each, _, _]")
    }
}

impl CostParameter {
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
    fn benchmark_source(self, device: &Device, count: u64) -> BenchmarkSource {
        let is_gpu = matches!(device.processor, Processor::Cuda { .. });
        let cache_bytes = device.speeds.cache_bytes.0;
        // Counts of f32 that stay in a CPU's cache with room to spare, and that do not on any device.
        let cached_elements = if is_gpu { 1 << 24 } else { (cache_bytes / 64).max(1 << 10) };
        let uncached_elements = cache_bytes.max((256 << 20) / count / 4).min(device.memory.0 / 16);
        let matmul_side = if is_gpu { 4096 } else { 768 };
        let matmul_rows = if is_gpu { 4096 } else { 256 };
        match self {
            Self::Launch => BenchmarkSource {
                declarations: "param b: f32[N, 8, 8] on S; state c: f32[N, 8, 8] on S;".into(),
                body: "for i in 0..64 { c = abs(c @ b) on S; }",
            },
            Self::Matmul => BenchmarkSource::matmul("f32", matmul_rows, matmul_side, matmul_side),
            Self::TensorMatmul => BenchmarkSource::matmul("f16", matmul_rows, matmul_side, matmul_side),
            Self::Elementwise if is_gpu => {
                let body = "let mut h = a; for i in 0..16 { h = gelu(h + 0.25); } c = h;";
                BenchmarkSource::elementwise(cached_elements, body)
            }
            // A CPU would wait for each step of a long dependency chain, which it seldom does in a model.
            Self::Elementwise => {
                let body = "c = gelu(a) + gelu(a + 0.25) + gelu(a + 0.5) + gelu(a + 0.75);";
                BenchmarkSource::elementwise(cached_elements, body)
            }
            Self::Cache => BenchmarkSource::elementwise(cached_elements, "c = a + 1.0;"),
            Self::Memory if is_gpu => BenchmarkSource::elementwise(uncached_elements, "c = a + 1.0;"),
            // What a CPU fetches from memory is mostly weights, which it only reads, as in this GEMV.
            Self::Memory => BenchmarkSource::matmul("f32", 1, uncached_elements.div_ceil(1024), 1024),
            Self::Exchange => BenchmarkSource {
                declarations: "state c: f32[N, N, 8] on S;".into(),
                body: "for i in 0..16 { c = abs(c + 1.0) on [_, each, _]; c = abs(c - 1.0) on S; }",
            },
            Self::Link(_) => {
                let length = cached_elements.div_ceil(count);
                let declarations =
                    format!("state c: f32[N, 1, {length}] on S; state whole: f32[N, 1, {length}] on [_, _, _];");
                BenchmarkSource { declarations, body: "c = c + 1.0; whole = c;" }
            }
        }
    }

    /// Makes this parameter of every device of `device_kind`, or of every such link, `factor` times as fast.
    fn scale(self, machine: &mut Machine, device_kind: &str, factor: f64) {
        for device in machine.devices_mut().iter_mut().filter(|device| device.kind == device_kind) {
            let Device { speeds, fitted, .. } = device;
            match self {
                Self::Launch => fitted.launch.0 /= factor,
                Self::Matmul => speeds.f32.0 *= factor,
                Self::TensorMatmul => speeds.tensor = speeds.tensor.map(|rate| rate * factor),
                Self::Elementwise => {
                    fitted.elementwise_efficiency = (fitted.elementwise_efficiency * factor).clamp(1e-4, 1.0)
                }
                Self::Cache => speeds.cache.0 *= factor,
                Self::Memory => speeds.memory.0 *= factor,
                Self::Exchange => fitted.exchange_launch.0 /= factor,
                Self::Link(_) => {}
            }
        }
        for link in machine.links_mut().filter(|link| self == Self::Link(link.kind)) {
            link.bandwidth = link.sustained() * factor;
            link.efficiency = 1.0;
        }
    }
}

struct Microbenchmark {
    parameter: CostParameter,
    devices: Vec<DeviceId>,
}

impl Microbenchmark {
    fn plan(&self, topology: &Topology) -> Result<Planned, AnyError> {
        let count = self.devices.len();
        let source = self.parameter.benchmark_source(topology.device(self.devices[0]), count as u64);
        let model = Model::parse("probe.tg", &source.text(count), &ModelOptions::default())?;
        Ok(model.plan(topology, &SearchOptions { devices: Some(self.devices.clone()), ..Default::default() })?)
    }
}

/// CPU devices all run at once, since they compete for memory. One GPU stands for its kind, and one pair for each kind
/// of link.
fn microbenchmarks(topology: &Topology) -> Vec<Microbenchmark> {
    let all: Vec<DeviceId> = topology.device_ids().collect();
    let is_on_cpus = matches!(topology.device(all[0]).processor, Processor::Cpu { .. });
    let mut benchmarks = Vec::new();
    for &id in &all {
        let kind = &topology.device(id).kind;
        if all[..id.index()].iter().any(|&earlier| topology.device(earlier).kind == *kind) {
            continue;
        }
        let specific = if is_on_cpus { CostParameter::Cache } else { CostParameter::TensorMatmul };
        for parameter in
            [CostParameter::Launch, CostParameter::Matmul, specific, CostParameter::Memory, CostParameter::Elementwise]
        {
            let devices = if is_on_cpus { all.clone() } else { vec![id] };
            benchmarks.push(Microbenchmark { parameter, devices });
        }
    }
    for &b in &all {
        for &a in &all[..b.index()] {
            let link = topology.path(a, b).bottleneck.map(CostParameter::Link);
            for parameter in std::iter::once(CostParameter::Exchange).chain(link) {
                if benchmarks.iter().all(|known| known.parameter != parameter) {
                    let devices = if is_on_cpus { all.clone() } else { vec![a, b] };
                    benchmarks.push(Microbenchmark { parameter, devices });
                }
            }
        }
    }
    benchmarks
}

/// A microbenchmark that has been timed, and how far its parameter has been moved to explain that.
struct ParameterFit<'a> {
    parameter: CostParameter,
    device_kind: &'a str,
    plan: Plan,
    measured: Seconds,
    total_factor: f64,
}

impl ParameterFit<'_> {
    /// Scales the parameter in `machine` by the factor, found by bisection, at which the simulator gives the measured time.
    fn refine(&mut self, machine: &mut Machine) -> Result<(), LoadError> {
        let mut too_slow = 1.0 / MAX_CHANGE / self.total_factor;
        let mut too_fast = MAX_CHANGE / self.total_factor;
        while too_fast > PRECISION * too_slow {
            let factor = f64::sqrt(too_slow * too_fast);
            let mut scaled = machine.clone();
            self.parameter.scale(&mut scaled, self.device_kind, factor);
            if simulate(&self.plan, 0, &topology_of(scaled)?).time > self.measured {
                too_slow = factor;
            } else {
                too_fast = factor;
            }
        }
        // A bisection that ran into either bound has explained nothing, so the parameter goes back to its first guess.
        let is_inside_bounds = (too_slow * self.total_factor).ln().abs() < 0.99 * MAX_CHANGE.ln();
        let factor = if is_inside_bounds { too_slow } else { 1.0 / self.total_factor };
        self.parameter.scale(machine, self.device_kind, factor);
        self.total_factor *= factor;
        Ok(())
    }
}

fn topology_of(machine: Machine) -> Result<Topology, LoadError> {
    Ok(Topology::new("probe", vec![(machine, 1)])?)
}

/// `machine` with the parameters that explain the times that `time` gives for the microbenchmarks.
pub(super) fn calibrate(
    mut machine: Machine,
    time: &mut dyn FnMut(&'static str, &Planned) -> Result<Seconds, AnyError>,
) -> Result<Machine, MeasureError> {
    let first_guess = topology_of(machine.clone())?;
    let mut fits = Vec::new();
    for benchmark in microbenchmarks(&first_guess) {
        let what = benchmark.parameter.name();
        let planned = benchmark.plan(&first_guess).map_err(|source| MeasureError::Benchmark { what, source })?;
        let measured = time(what, &planned).map_err(|source| MeasureError::Benchmark { what, source })?;
        fits.push(ParameterFit {
            parameter: benchmark.parameter,
            device_kind: &first_guess.device(benchmark.devices[0]).kind,
            plan: planned.outline().clone(),
            measured,
            total_factor: 1.0,
        });
    }
    for _ in 0..ROUNDS {
        for fit in &mut fits {
            fit.refine(&mut machine)?;
        }
    }
    for device in machine.devices_mut() {
        device.basis = Basis::Measured;
    }
    Ok(machine)
}

/// The median time of a call, as `tg bench` would give it.
pub(super) fn median_call_time(what: &'static str, planned: &Planned) -> Result<Seconds, AnyError> {
    const MIN_CALLS: usize = 9;
    const MIN_DURATION: Duration = Duration::from_millis(400);
    eprintln!("measuring {what}");
    let mut session = Session::load(planned.compile()?, &Random::weights(0), &Default::default())?;
    let mut call = session.prepare("main", &Random::inputs(0))?;
    let start = Instant::now();
    let mut times = Vec::new();
    while times.len() < MIN_CALLS || start.elapsed() < MIN_DURATION {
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

    /// Simulates the benchmarks on a machine whose parameters are off by known factors, and expects them back.
    fn check_recovery(guess: Machine) {
        let topology = |machine: &Machine| Topology::new("test", vec![(machine.clone(), 1)]).unwrap();
        let mut real = guess.clone();
        for (benchmark, factor) in
            microbenchmarks(&topology(&guess)).into_iter().zip([0.6, 1.3, 0.8].into_iter().cycle())
        {
            benchmark.parameter.scale(&mut real, &guess.devices()[0].kind, factor);
        }
        let real = topology(&real);
        let fitted = calibrate(guess, &mut |_, planned| Ok(simulate(planned.outline(), 0, &real).time)).unwrap();
        let parameters = |topology: &Topology| {
            let Device { speeds, fitted, .. } = topology.device(DeviceId(0));
            let links = topology.device_ids().skip(1).map(|to| topology.path(DeviceId(0), to).sustained.0);
            let rates = [speeds.f32.0, speeds.tensor.map_or(1.0, |rate| rate.0), speeds.cache.0, speeds.memory.0];
            let others = [fitted.launch.0, fitted.exchange_launch.0, fitted.elementwise_efficiency];
            links.chain(rates).chain(others).collect::<Vec<_>>()
        };
        let got = parameters(&topology(&fitted));
        let expected = parameters(&real);
        assert!(got.iter().zip(&expected).all(|(a, b)| (a / b - 1.0).abs() < 0.03), "{got:?} is not {expected:?}");
        assert_eq!(fitted.devices()[0].basis, Basis::Measured);
    }

    #[test]
    fn the_benchmarks_determine_the_parameters_of_cpu_devices() {
        check_recovery(HostCpu::typical(8, 32, Bytes(64 << 30)).machine(1));
        check_recovery(HostCpu::typical(6, 64, Bytes(64 << 30)).machine(3));
    }

    #[test]
    fn the_benchmarks_determine_the_parameters_of_gpus_and_both_their_links() {
        check_recovery(tg_topology::load("examples/topologies/bridged-pairs.toml", None).unwrap().machine(0).clone());
    }
}
