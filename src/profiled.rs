//! Fits a topology's speeds to a profile, so that the cost model gives the times that were measured.
//!
//! A device gets two factors, one for matmuls and attention and one for all other kernels. The links get two as well, one
//! inside machines and one between them.

use crate::tune::{self, Tuning};
use crate::{Error, Topology};
use std::collections::BTreeMap;
use std::path::Path;
use tg_ir::ids::DeviceId;
use tg_ir::kernel::NestKind;
use tg_ir::plan::{Kernel, Launch};
use tg_ir::units::{Bytes, Seconds};
use tg_passes::cost::{Fabric, KernelCost};
use tg_runtime::profile::{DeviceProfile, Profile};
use tg_topology::{Basis, Device, Processor};

/// Like devices within this ratio of their median are taken to be alike, so that noise does not make shards unequal.
const NOISE: f64 = 1.15;
/// Smaller exchanges say more of latency than of bandwidth.
const LEAST_TELLING: f64 = (256 << 10) as f64;
/// No fit moves a speed by more than this.
const MOST_FACTOR: f64 = 100.0;

type Factors = [f64; 2];

/// What `--profile` reads.
pub enum Measured {
    Run(Profile),
    Kernels(Tuning),
}

impl Measured {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let refuse = |cause: String| Error::Read { path: path.into(), cause: std::io::Error::other(cause) };
        let malformed =
            |cause| refuse(format!("it is not a profile that `tg run --profile` or `tg tune` wrote: {cause}"));
        let text = crate::files::read_text(path, "a profile")?;
        let mut json: serde_json::Value = serde_json::from_str(&text).map_err(malformed)?;
        let is_tuning = json.get("tuned").is_some();
        let known = if is_tuning { tune::VERSION } else { tg_runtime::profile::VERSION };
        match json["version"].as_u64() {
            Some(1) => name_constants(&mut json),
            Some(other) if other != known => {
                return Err(refuse(format!(
                    "it has format version {other}, and this version of tg reads only 1 to {known}"
                )));
            }
            _ => {}
        }
        let measured = match is_tuning {
            true => serde_json::from_value(json).map(Self::Kernels),
            false => serde_json::from_value(json).map(Self::Run),
        };
        measured.map_err(malformed)
    }
}

/// Migrates either kind of profile from version 1, which wrote `null` for a constant that is infinite or NaN. Which of
/// those it was makes no difference to a kernel's time.
fn name_constants(json: &mut serde_json::Value) {
    match json {
        serde_json::Value::Array(items) => items.iter_mut().for_each(name_constants),
        serde_json::Value::Object(fields) => match fields.get_mut("Float") {
            Some(constant) if constant.is_null() => *constant = "NaN".into(),
            _ => fields.values_mut().for_each(name_constants),
        },
        _ => {}
    }
}

pub fn scaled(device: &Device, [products, others]: Factors) -> Device {
    let mut new = Device { basis: Basis::Profiled, ..device.clone() };
    (new.speeds.f32, new.speeds.tensor) =
        (device.speeds.f32 * products, device.speeds.tensor.map(|rate| rate * products));
    (new.speeds.memory, new.speeds.cache) = (device.speeds.memory * others, device.speeds.cache * others);
    new.fitted.elementwise_efficiency *= others / products;
    new.fitted.sustained = 1.0;
    new
}

/// How much faster than `device` one is that ran each kernel so often in such a time. A kind of kernel that took under a
/// twentieth of the time follows the other.
pub fn fit(device: &Device, is_cold: bool, timed: &[(&Kernel, f64, Seconds)]) -> Factors {
    let kind = |kernel: &Kernel| usize::from(!matches!(kernel.nest.kind(), NestKind::Matmul | NestKind::Attention));

    let mut factors = [1.0; 2];
    for _ in 0..12 {
        let (trial, mut predicted, mut measured) =
            (Device { timed: Default::default(), ..scaled(device, factors) }, [0.0; 2], [0.0; 2]);
        for &(kernel, runs, time) in timed {
            let is_weight = |buffer: usize| is_cold && kind(kernel) == 0 && buffer + 1 == kernel.nest.buffers.len();
            predicted[kind(kernel)] += KernelCost::new(&trial, kernel).time(is_weight).0 * runs;
            measured[kind(kernel)] += time.0;
        }
        let telling = [0, 1].map(|own| if 20.0 * measured[own] > measured[1 - own] { own } else { 1 - own });
        let step = |own: usize| if measured[own] > 0.0 { predicted[own] / measured[own] } else { 1.0 };
        factors = [0, 1].map(|own| (factors[own] * step(telling[own])).clamp(1.0 / MOST_FACTOR, MOST_FACTOR));
    }
    factors
}

fn median(mut all: Vec<f64>) -> Option<f64> {
    all.sort_by(f64::total_cmp);
    all.get(all.len() / 2).copied()
}

/// For the links inside machines and those between them. The device that comes last to a collective waits for no other,
/// so its time is the collective's own.
fn link_factors(topology: &Topology, profile: &Profile) -> Factors {
    let mut quickest = BTreeMap::new();
    for own in profile
        .devices
        .iter()
        .flat_map(|device| &device.collectives)
        .filter(|own| own.bytes >= LEAST_TELLING * own.runs)
    {
        let best = quickest.entry(&own.name).or_insert(own);
        *best = if own.bytes_per_s > best.bytes_per_s { own } else { best };
    }
    let (mesh, mut predicted, mut measured) = (&profile.mesh, [0.0; 2], [0.0; 2]);
    for own in quickest
        .into_values()
        .filter(|own| own.runs > 0.0 && own.axes.iter().all(|axis| axis.index() < mesh.axes.len()))
    {
        let machines: Vec<usize> =
            mesh.group(0, &own.axes).into_iter().map(|rank| topology.locate(mesh.devices[rank]).machine).collect();
        let kind = usize::from(machines.iter().any(|&machine| machine != machines[0]));
        let time = Fabric::along(topology, mesh, &own.axes)
            .exchange_time(Bytes((own.bytes / own.runs) as u64), machines.len().max(2) - 1);
        (predicted[kind], measured[kind]) = (predicted[kind] + time.0 * own.runs, measured[kind] + own.time_s.0);
    }
    [0, 1].map(|kind| {
        if measured[kind] > 0.0 {
            (predicted[kind] / measured[kind]).clamp(1.0 / MOST_FACTOR, MOST_FACTOR)
        } else {
            1.0
        }
    })
}

/// Devices that the profile lacks get the median of their kind.
pub fn profiled(topology: &Topology, profile: &Profile) -> Result<Topology, Error> {
    let refuse = |cause: String| Err(Error::Profile { topology: profile.topology.clone(), cause });
    let mut ids = profile.devices.iter().map(|own| own.device).chain(profile.mesh.devices.iter().copied());
    if let Some(id) = ids.find(|id| id.index() >= topology.device_count()) {
        return refuse(format!("it has {id}, and {} has only {}", topology.name(), topology.device_count()));
    }
    let size = profile.mesh.axes.iter().try_fold(1usize, |size, axis| size.checked_mul(axis.size));
    if profile.devices.is_empty() || size != Some(profile.mesh.devices.len()) || size == Some(0) {
        return refuse("its mesh and its devices do not agree".into());
    }
    let is_on_gpus = matches!(topology.device(profile.devices[0].device).processor, Processor::Cuda { .. });
    if profile.definitions.iter().any(|kernel| matches!(kernel.launch, Launch::Cuda { .. }) != is_on_gpus) {
        return refuse(format!("it is of another kind of device than {} has", topology.name()));
    }
    if let Some(kernel) = profile.definitions.iter().find(|kernel| !kernel.nest.is_well_formed()) {
        return refuse(format!("its kernel {:?} is malformed", kernel.name));
    }
    let definitions: BTreeMap<&str, &Kernel> =
        profile.definitions.iter().map(|kernel| (kernel.name.as_str(), kernel)).collect();
    let fit = |own: &DeviceProfile| {
        let timed = own.kernels.iter().filter_map(|it| Some((*definitions.get(&*it.name)?, it.runs, it.time_s)));
        let device = topology.device(own.device);
        (own.device, fit(device, own.memory_bytes > device.speeds.cache_bytes, &timed.collect::<Vec<_>>()))
    };
    let fitted: BTreeMap<DeviceId, Factors> = profile.devices.iter().map(fit).collect();
    let mut usual: BTreeMap<&str, Option<Factors>> = BTreeMap::new();
    let links = link_factors(topology, profile);
    let (mut machines, mut first) = (Vec::<(tg_topology::Machine, usize)>::new(), 0);
    for number in 0..topology.machine_count() {
        let (design, mut machine) = (topology.machine(number), topology.machine(number).clone());
        for (slot, device) in design.devices().iter().enumerate() {
            let typical = *usual.entry(&device.kind).or_insert_with(|| {
                let like = || fitted.iter().filter(|(id, _)| topology.device(**id).kind == device.kind);
                let [products, others] = [0, 1].map(|kind| median(like().map(|(_, own)| own[kind]).collect()));
                Some([products?, others?])
            });
            let Some(typical) = typical else { continue };
            let differs = |own: &&Factors| {
                (own[0] / typical[0]).ln().abs() > NOISE.ln() || (own[1] / typical[1]).ln().abs() > 2.0 * NOISE.ln()
            };
            machine.devices_mut()[slot] =
                scaled(device, *fitted.get(&DeviceId::new(first + slot)).filter(differs).unwrap_or(&typical));
        }
        machine.links_mut().for_each(|link| link.efficiency *= links[usize::from(link.kind.is_network())]);
        first += design.devices().len();
        match machines
            .last_mut()
            .filter(|last| std::ptr::eq(topology.machine(number - 1), design) && last.0.devices() == machine.devices())
        {
            Some(last) => last.1 += 1,
            None => machines.push((machine, 1)),
        }
    }
    let all = Topology::new(topology.name(), machines).and_then(|all| all.first(topology.device_count()));
    Ok(all.map_err(crate::topo::Error::from)?)
}
