//! What a user might ask for in place of the free search: the usual recipes, random strategies, and random pins.

use fastrand::Rng;
use std::fmt;
use tg_ir::plan::{Plan, Port};
use tg_ir::spelling::stem;

/// The devices that a server's fast links join.
const SERVER: u64 = 8;
/// Pins go on the inputs, and on weights with at least this share of the bytes of the largest.
const MIN_PINNED_SHARE: f64 = 0.05;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Rival {
    pub strategy: String,
    pub mesh: Option<String>,
    pub pins: Vec<String>,
}

/// As the flags of `tg plan`.
impl fmt::Display for Rival {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.mesh {
            Some(mesh) => write!(f, "--mesh {mesh}")?,
            None => write!(f, "--strategy {}", self.strategy)?,
        }
        self.pins.iter().try_for_each(|pin| write!(f, " --pin '{pin}'"))
    }
}

fn of_strategy(strategy: String) -> Rival {
    Rival { strategy, ..Rival::default() }
}

fn divisors(count: u64) -> Vec<u64> {
    (1..=count).filter(|&divisor| count.is_multiple_of(divisor)).collect()
}

/// DDP, ZeRO and FSDP; Megatron's tensor, context, expert and pipeline parallelism. A model may not allow all of them.
pub fn recipes(devices: u64) -> Vec<Rival> {
    let in_server = divisors(devices).into_iter().rfind(|&divisor| divisor <= SERVER).unwrap_or(1);
    let servers = devices / in_server;
    let mut strategies: Vec<String> = [0, 1, 3].map(|zero| format!("dp={devices},tp=1,pp=1,zero={zero}")).into();
    strategies.extend([
        format!("dp={servers},tp={in_server},pp=1"),
        format!("dp=1,tp={in_server},pp={servers}"),
        format!("dp={in_server},tp=1,pp={servers}"),
        format!("dp=1,cp={servers},tp={in_server},pp=1"),
        format!("dp={servers},cp={in_server},tp=1,pp=1"),
        format!("cp={devices}"),
        format!("tp={devices}"),
        format!("pp={devices}"),
        format!("ep={in_server}"),
        "tp=2".into(),
        "pp=2".into(),
    ]);
    strategies.into_iter().map(of_strategy).collect()
}

/// Fixes each key or leaves it free, at random.
pub fn random_strategy(rng: &mut Rng, devices: u64) -> Rival {
    let mut items = Vec::new();
    let mut keys = ["dp", "cp", "tp", "pp"];
    rng.shuffle(&mut keys);
    let mut left = devices;
    for key in keys {
        if rng.bool() {
            let degree = rng.choice(divisors(left)).unwrap_or(1);
            left /= degree;
            items.push(format!("{key}={degree}"));
        }
    }
    let others: [(&str, &[&str]); 6] = [
        ("ep", &["2", "4", "8"]),
        ("zero", &["0", "1", "2", "3"]),
        ("recompute", &["none", "selective", "full"]),
        ("micro_batch", &["1", "2", "4"]),
        ("schedule", &["gpipe", "1f1b", "zero-bubble", "dualpipe-v"]),
        ("interleave", &["1", "2"]),
    ];
    for (key, values) in others {
        if rng.usize(..others.len()) == 0 {
            items.push(format!("{key}={}", values[rng.usize(..values.len())]));
        }
    }
    of_strategy(items.join(","))
}

/// Declares a mesh of one or two axes, and along each splits a random dimension of an input or of a large weight.
pub fn random_pins(rng: &mut Rng, devices: u64, plan: &Plan) -> Rival {
    let inner = rng.choice(divisors(devices)).unwrap_or(1);
    let axes: Vec<(&str, u64)> = [("x", devices / inner), ("y", inner)].into_iter().filter(|axis| axis.1 > 1).collect();

    let stored = plan.storage.iter().map(|stored| &stored.port);
    let largest = stored.clone().map(|port| port.ty.bytes().0).max().unwrap_or(0);
    let mut weights: Vec<&Port> =
        stored.filter(|port| port.ty.bytes().0 as f64 >= MIN_PINNED_SHARE * largest as f64).collect();
    weights.sort_by_key(|port| stem(&port.name));
    weights.dedup_by_key(|port| stem(&port.name));
    let inputs: Vec<&Port> = plan.entries[0].inputs.iter().filter(|port| port.ty.rank() > 0).collect();

    let mut pinned: Vec<(String, Vec<Vec<&str>>)> = Vec::new();
    for &(axis, _) in &axes {
        let ports = if inputs.is_empty() || rng.bool() { &weights } else { &inputs };
        let Some(port) = rng.choice(ports) else { continue };
        let glob = stem(&port.name);
        let position = pinned.iter().position(|(known, _)| *known == glob).unwrap_or_else(|| {
            pinned.push((glob, vec![Vec::new(); port.ty.rank()]));
            pinned.len() - 1
        });
        pinned[position].1[rng.usize(..port.ty.rank())].push(axis);
    }
    let spelt = |axes: &Vec<&str>| match axes[..] {
        [] => "?".into(),
        [axis] => axis.into(),
        _ => format!("({})", axes.join(",")),
    };
    let pins =
        pinned.iter().map(|(glob, dims)| format!("{glob}=[{}]", dims.iter().map(spelt).collect::<Vec<_>>().join(",")));
    let mesh: Vec<String> = axes.iter().map(|(name, size)| format!("{name}={size}")).collect();
    Rival { mesh: Some(mesh.join(",")), pins: pins.collect(), ..Rival::default() }
}
