//! Runs one of the bundle's plans, compares its results and times it.

use crate::{Hardware, Row, Timing, Verdict};
use std::path::Path;
use std::time::Instant;
use tg_gpu_check::{Case, Error, Params, SEED, Tolerance, plan_file, sample};
use tg_ir::units::Seconds;
use tg_runtime::{
    Call, CudaError, Options, Port, Random, Role, Session, Tensor, TensorFiles, TensorSource, TransportKind,
};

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
    let load = |check_replicas| {
        let options = Options { transport, oversubscribe: true, check_replicas, ..Options::default() };
        let mut session = Session::load(plan.clone(), &Params, &options)?;
        session.prepare(&case.entry, &Random::inputs(SEED)).map(|call| (session, call))
    };
    let (mut session, mut call) = match load(true) {
        Err(tg_runtime::Error::Cuda(
            lack @ (CudaError::NoNccl { .. } | CudaError::NoPeerAccess { .. } | CudaError::SharedGpus { .. }),
        )) => return Ok(Row::new(Verdict::Skipped, lack)),
        loaded => loaded?,
    };
    // A session's first call queues its kernels one by one.
    session.run(&mut call)?;
    let eager_error = compare(bundle, case, &mut session, &call).map_err(|error| format!("without graphs, {error}"))?;
    drop(session);

    // Its later calls replay graphs. They follow a call on other inputs, whose results a graph that did nothing would leave.
    let (mut session, mut call) = load(!case.large)?;
    session.call(&case.entry, &Random::inputs(SEED + 1))?;
    let measured = median_time(&mut session, &mut call, if case.large { TIMED_CALLS } else { 1 })?;
    let replay_error = compare(bundle, case, &mut session, &call).map_err(|error| format!("from graphs, {error}"))?;

    let sharing = if shared { ", on shared GPUs" } else { "" };
    let worst = eager_error.max(replay_error);
    let mut row = Row::new(Verdict::Passed, format!("error {:.0}% of that allowed{sharing}", 100.0 * worst));
    if case.large {
        let entry = plan.entries.iter().find(|entry| entry.name == case.entry).ok_or("the plan has no such entry")?;
        row.timing = Some(Timing { measured, predicted: entry.predicted });
        row.remark += &format!(", predicted for {}", plan.topology);
    }
    Ok(row)
}

/// The greatest error of any result, as a fraction of what is allowed.
fn compare(bundle: &Path, case: &Case, session: &mut Session, call: &Call) -> Result<f64, Error> {
    let files = TensorFiles::open([case.expected(bundle)])?;
    let mut worst: f64 = 0.0;
    for tolerance in &case.results {
        let got = match call.outputs().iter().find(|(output, _)| *output == tolerance.name) {
            Some((_, output)) => sample(output),
            None => sample(&session.stored(&tolerance.name)?),
        };
        let expected = files.tensor(Role::Inputs, &Port::unplaced(&tolerance.name, got.ty.clone()))?;
        worst = worst.max(share_of_tolerance(&got, &expected, tolerance)?);
    }
    Ok(worst)
}

fn share_of_tolerance(got: &Tensor, expected: &Tensor, tolerance: &Tolerance) -> Result<f64, Error> {
    let name = &tolerance.name;
    let mut worst: f64 = 0.0;
    let mut squared_errors = 0.0;
    let mut squared_elements = 0.0;
    for (got, expected) in got.scalars().zip(expected.scalars()) {
        let error = if got == expected { 0.0 } else { (got.as_f64() - expected.as_f64()).abs() };
        if error.is_nan() || error > tolerance.absolute {
            return Err(format!("`{name}` has {got} instead of {expected}").into());
        }
        worst = worst.max(error / tolerance.absolute.max(f64::MIN_POSITIVE));
        squared_errors += error * error;
        squared_elements += expected.as_f64().powi(2);
    }
    if let Some(allowed) = tolerance.relative_norm {
        let relative = (squared_errors / squared_elements.max(f64::MIN_POSITIVE)).sqrt();
        if relative > allowed {
            return Err(format!("the errors of `{name}` have {relative:.1e} of its norm").into());
        }
        worst = worst.max(relative / allowed);
    }
    Ok(worst)
}

/// The first call, which builds graphs, does not move the median of many.
fn median_time(session: &mut Session, call: &mut Call, calls: usize) -> Result<Seconds, Error> {
    let time = |_| {
        let start = Instant::now();
        session.run(call).map(|()| start.elapsed())
    };
    let mut times: Vec<_> = (0..calls).map(time).collect::<Result<_, _>>()?;
    times.sort_unstable();
    Ok(Seconds(times[calls / 2].as_secs_f64()))
}
