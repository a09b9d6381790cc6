//! The keys of a topology file that set one figure of a device or a link. Reading and writing both follow these lists.

use super::error::Mistake;
use super::fields::{Field, Table};
use tg_ir::quantity::Quantity;
use tg_ir::units::{Bandwidth, Bytes, FlopRate, Seconds};
use tg_topology::{Device, Link, Processor};

/// A figure, and how it is spelt.
pub(super) enum Setting<'a> {
    Size(&'a mut Bytes),
    Rate(&'a mut Bandwidth),
    Arithmetic(&'a mut FlopRate),
    Time(&'a mut Seconds),
    Share(&'a mut f64),
    /// A whole number within these bounds.
    Count(&'a mut u32, usize, usize),
    Flag(&'a mut bool),
}

pub(super) type Settings<'a> = Vec<(&'static str, Setting<'a>)>;

/// What a device is.
pub(super) fn build(device: &mut Device) -> Settings<'_> {
    let mut settings = vec![("memory", Setting::Size(&mut device.memory))];
    match &mut device.processor {
        Processor::Cpu { threads, vector_bytes, l1_bytes, l2_bytes } => settings.extend([
            ("threads", Setting::Count(threads, 1, 4096)),
            ("vector_bytes", Setting::Count(vector_bytes, 16, 64)),
            ("l1", Setting::Size(l1_bytes)),
            ("l2", Setting::Size(l2_bytes)),
        ]),
        Processor::Cuda { capability, multiprocessors, shared_bytes, .. } => settings.extend([
            ("capability", Setting::Count(capability, 50, 999)),
            ("multiprocessors", Setting::Count(multiprocessors, 1, 4096)),
            ("shared_memory", Setting::Size(shared_bytes)),
            ("pcie_peer_access", Setting::Flag(&mut device.pcie_peer_access)),
        ]),
    }
    settings
}

/// How fast a device is.
pub(super) fn speed(device: &mut Device) -> Settings<'_> {
    let (speeds, tuning) = (&mut device.speeds, &mut device.fitted);
    let mut settings = vec![("f32", Setting::Arithmetic(&mut speeds.f32))];
    settings.extend(speeds.tensor.as_mut().map(|rate| ("tensor", Setting::Arithmetic(rate))));
    settings.push(("memory_bandwidth", Setting::Rate(&mut speeds.memory)));
    if matches!(device.processor, Processor::Cpu { .. }) {
        settings.push(("cache", Setting::Size(&mut speeds.cache_bytes)));
        settings.push(("cache_bandwidth", Setting::Rate(&mut speeds.cache)));
    }
    settings.extend([
        ("matmul_efficiency", Setting::Share(&mut tuning.matmul_efficiency)),
        ("elementwise_efficiency", Setting::Share(&mut tuning.elementwise_efficiency)),
        ("memory_efficiency", Setting::Share(&mut tuning.memory_efficiency)),
        ("launch", Setting::Time(&mut tuning.launch)),
        ("exchange_launch", Setting::Time(&mut tuning.exchange_launch)),
    ]);
    if matches!(device.processor, Processor::Cuda { .. }) {
        settings.push(("attention_efficiency", Setting::Share(&mut tuning.attention_efficiency)));
        settings.push(("sustained", Setting::Share(&mut tuning.sustained)));
    }
    settings
}

/// What a link has besides its kind and its bandwidth.
pub(super) fn link(link: &mut Link) -> Settings<'_> {
    vec![
        ("latency", Setting::Time(&mut link.latency)),
        ("ramp", Setting::Time(&mut link.ramp)),
        ("efficiency", Setting::Share(&mut link.efficiency)),
        ("reduces", Setting::Flag(&mut link.reduces)),
    ]
}

pub(super) fn keys(settings: Settings) -> Vec<&'static str> {
    settings.into_iter().map(|(key, _)| key).collect()
}

/// Sets each figure that `table` gives, and tells whether there were any.
pub(super) fn read(settings: Settings, table: &Table) -> Result<bool, Mistake> {
    let mut any = false;
    for (key, setting) in settings {
        if let Some(field) = table.get(key) {
            setting.read(field)?;
            any = true;
        }
    }
    Ok(any)
}

/// Each figure as `key = value`.
pub(super) fn write(settings: Settings) -> Vec<String> {
    settings.into_iter().map(|(key, setting)| format!("{key} = {}", setting.written())).collect()
}

impl Setting<'_> {
    fn read(self, field: Field) -> Result<(), Mistake> {
        match self {
            Self::Size(size) => *size = field.quantity()?,
            Self::Rate(rate) => *rate = field.quantity()?,
            Self::Arithmetic(rate) => *rate = field.quantity()?,
            Self::Time(time) => *time = field.quantity()?,
            Self::Share(share) => *share = field.real(0.0001..=1.0)?,
            Self::Count(count, least, most) => *count = field.whole(least..=most)? as u32,
            Self::Flag(flag) => *flag = field.flag()?,
        }
        Ok(())
    }

    fn written(&self) -> String {
        match self {
            Self::Size(size) => format!("{:?}", size.written()),
            Self::Rate(rate) => format!("{:?}", rate.written()),
            Self::Arithmetic(rate) => format!("{:?}", rate.written()),
            Self::Time(time) => format!("{:?}", time.written()),
            Self::Share(share) => format!("{:?}", (**share * 1e4).round().max(1.0) / 1e4),
            Self::Count(count, ..) => count.to_string(),
            Self::Flag(flag) => flag.to_string(),
        }
    }
}
