//! Runs one of the bundle's plans, compares its results and times it.

use crate::{Hardware, Row, Verdict};
use std::path::Path;
use std::process::Command;
use std::time::Instant;
use tg_gpu_check::{Case, Error, SEED, plan_file, sample};
use tg_ir::units::Seconds;
use tg_runtime::{Call, CudaError, Options, Port, Random, Role, Session, TensorFiles, TensorSource, TransportKind};

const TIMED_CALLS: usize = 21;

pub fn check(bundle: &Path, case: &Case, transport: TransportKind, hardware: &Hardware) -> Result<Row, Error> {
    let oldest = hardware.gpus.iter().take(case.devices).map(|gpu| gpu.capability).min().unwrap_or(0);
    let Some(&capability) = case.capabilities.iter().rfind(|&&capability| capability <= oldest) else {
        return Err(format!("the bundle has no plan for sm_{oldest}").into());
    };
    let shared = case.devices > hardware.gpus.len();
    if case.large && (hardware.emulated || shared) {
        return Ok(Row::new(Verdict::Skipped, if shared { "too few GPUs to time it" } else { "too large to emulate" }));
    }
    let plan = tg_runtime::read_plan(&plan_file(bundle, &case.plan, capability))?;
    let predicted = plan.entries.iter().find(|entry| entry.name == case.entry).map(|entry| entry.predicted);
    let load = |check_replicas| {
        let options = Options { transport, oversubscribe: true, check_replicas, ..Options::default() };
        let mut session = Session::load(plan.clone(), &Random::weights(SEED), &options)?;
        session.prepare(&case.entry, &Random::inputs(SEED)).map(|call| (session, call))
    };
    let (mut session, mut call) = match load(true) {
        Err(tg_runtime::Error::Cuda(
            lack @ (CudaError::NoNccl { .. } | CudaError::NoPeerAccess { .. } | CudaError::SharedGpus { .. }),
        )) => return Ok(Row::new(Verdict::Skipped, lack)),
        loaded => loaded?,
    };
    // The first call queues its kernels one by one, and the second replays graphs.
    let mut worst: f64 = 0.0;
    for way in ["without graphs", "from graphs"] {
        session.run(&mut call)?;
        worst = worst.max(compare(bundle, case, &mut session, &call).map_err(|error| format!("{way}, {error}"))?);
    }
    let sharing = if shared { ", on shared GPUs" } else { "" };
    let mut row = Row::new(Verdict::Passed, format!("error {:.0}% of that allowed{sharing}", 100.0 * worst));
    if !hardware.emulated && !shared {
        drop(session);
        let (mut session, mut call) = load(false)?;
        let times = [median_time(&mut session, &mut call)?, predicted.unwrap_or_default()];
        row.times = Some(times.map(|time| time.to_string()));
        row.remark += &format!(", predicted for {}", plan.topology);
        drop(session);
        if let Some(dtype) = &case.peer {
            row.remark += &match peer(bundle, &case.entry, dtype) {
                Ok((name, time)) => format!("; {:.2} times as fast as {name}", time / times[0].0),
                Err(error) => format!("; no peer: {error}"),
            };
        }
    }
    Ok(row)
}

/// What does the same work in PyTorch, and in how many seconds.
fn peer(bundle: &Path, entry: &str, dtype: &str) -> Result<(String, f64), Error> {
    let output = Command::new("python3").arg(bundle.join("peers.py")).args([entry, dtype]).output();
    let output = output.map_err(|error| format!("python3: {error}"))?;
    let last = |bytes| String::from_utf8_lossy(bytes).lines().last().unwrap_or_default().to_string();
    serde_json::from_str(&last(&output.stdout)).map_err(|_| last(&output.stderr).into())
}

/// The greatest error of any result, as a fraction of what is allowed.
fn compare(bundle: &Path, case: &Case, session: &mut Session, call: &Call) -> Result<f64, Error> {
    let (files, mut worst) = (TensorFiles::open([case.expected(bundle)])?, 0.0f64);
    for (name, allowed) in &case.results {
        let got = match call.outputs().iter().find(|(output, _)| output == name) {
            Some((_, output)) => sample(output),
            None => sample(&session.stored(name)?),
        };
        let port = Port::unplaced(name, got.ty.clone());
        for (got, expected) in got.scalars().zip(files.tensor(Role::Inputs, &port)?.scalars()) {
            let error = if got == expected { 0.0 } else { (got.as_f64() - expected.as_f64()).abs() };
            if error.is_nan() || error > *allowed {
                return Err(format!("`{name}` has {got} instead of {expected}").into());
            }
            worst = worst.max(error / allowed.max(f64::MIN_POSITIVE));
        }
    }
    Ok(worst)
}

/// The first two calls, which warm up and build graphs, are too few to move the median.
fn median_time(session: &mut Session, call: &mut Call) -> Result<Seconds, Error> {
    let time = |_| {
        let start = Instant::now();
        session.run(call).map(|()| start.elapsed())
    };
    let mut times: Vec<_> = (0..TIMED_CALLS).map(time).collect::<Result<_, _>>()?;
    times.sort_unstable();
    Ok(Seconds(times[TIMED_CALLS / 2].as_secs_f64()))
}
