//! The decisions of a plan, kept so that a later search can be held to them. `docs/inspecting.md` describes the file.
//!
//! A lock names no line of the source and no value inside an entry, so it outlives edits that change no decision.

use crate::graph::Origin;
use crate::layout::{Layout, MeshAxis};
use crate::module::{Entry, Module, Storage, StorageKind};
use crate::op::Op;
use crate::plan::{CollectiveKind, Plan};
use crate::spelling::stem;
use crate::types::TensorType;
use crate::units::Bytes;
use rustc_hash::FxHashMap;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Lock {
    pub axes: Vec<MeshAxis>,
    /// In the words of `--strategy`; empty if the search was over layouts alone.
    pub strategy: String,
    pub storage: Vec<LockedLayout>,
    pub entries: Vec<LockedEntry>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LockedEntry {
    pub name: String,
    pub values: Vec<LockedLayout>,
    pub collectives: Vec<LockedCollectives>,
}

/// A tensor's name may have a `*` for each number between dots.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum LockSubject {
    Param(String),
    State(String),
    Input(String),
    Output(String),
    /// Every op of this name that gives the type. It may be listed with several layouts.
    Op(String),
}

/// Where a decision is written down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DecisionSource {
    /// The lock was taken from a plan, and this is the first line of the model that the decision concerns.
    Model(Origin),
    /// The lock was read, and this is the line of its file.
    File(u32),
}

#[derive(Clone, Debug, PartialEq)]
pub struct LockedLayout {
    pub subject: LockSubject,
    pub ty: TensorType,
    pub layout: Layout,
    pub source: DecisionSource,
}

/// Collectives of one kind, group and size.
#[derive(Clone, Debug, PartialEq)]
pub struct LockedCollectives {
    pub kind: CollectiveKind,
    pub axes: Vec<String>,
    pub bytes: Bytes,
    pub count: usize,
    pub source: DecisionSource,
}

impl LockSubject {
    pub fn stored(storage: &Storage) -> Self {
        match storage.kind {
            StorageKind::Param => Self::Param(storage.name.clone()),
            StorageKind::State => Self::State(storage.name.clone()),
        }
    }

    /// The same with `*` for the numbers in its name.
    pub fn stem(&self) -> Self {
        match self {
            Self::Param(name) => Self::Param(stem(name)),
            Self::State(name) => Self::State(stem(name)),
            Self::Input(name) => Self::Input(stem(name)),
            Self::Output(name) => Self::Output(stem(name)),
            Self::Op(_) => self.clone(),
        }
    }
}

/// Writes tensors that differ only in the numbers in their names as one, and drops what is then repeated.
fn condensed(all: Vec<LockedLayout>) -> Vec<LockedLayout> {
    let mut families: FxHashMap<LockSubject, Vec<&LockedLayout>> = FxHashMap::default();
    all.iter().for_each(|laid| families.entry(laid.subject.stem()).or_default().push(laid));
    families.retain(|_, family| {
        family.len() > 1 && family.iter().all(|laid| (&laid.ty, &laid.layout) == (&family[0].ty, &family[0].layout))
    });
    let mut seen = rustc_hash::FxHashSet::default();
    let condensed = all.iter().filter_map(|laid| {
        let subject = Some(laid.subject.stem()).filter(|stem| families.contains_key(stem));
        let subject = subject.unwrap_or_else(|| laid.subject.clone());
        seen.insert((subject.clone(), &laid.ty, &laid.layout)).then(|| LockedLayout { subject, ..laid.clone() })
    });
    condensed.collect()
}

/// The layout of every param and state of a partitioned module.
pub fn stored(module: &Module) -> Vec<LockedLayout> {
    let laid = |storage: &Storage| {
        let (ty, layout) = (storage.ty.clone(), storage.layout.clone()?);
        Some(LockedLayout {
            subject: LockSubject::stored(storage),
            ty,
            layout,
            source: DecisionSource::Model(storage.origin),
        })
    };
    module.storage.iter().filter_map(laid).collect()
}

/// The layout of every input, op and output of a partitioned entry.
pub fn values(entry: &Entry) -> Vec<LockedLayout> {
    let computed = entry.graph.nodes().filter_map(|(_, node)| match &node.op {
        Op::Read(_) | Op::Constant(_) | Op::Reshard => None,
        Op::Input(input) => Some((LockSubject::Input(entry.inputs[*input].name.clone()), node)),
        op => Some((LockSubject::Op(op.name()), node)),
    });
    let outputs = entry.outputs.iter().map(|(name, value)| (LockSubject::Output(name.clone()), &entry.graph[*value]));
    let laid = computed.chain(outputs).filter_map(|(subject, node)| {
        Some(LockedLayout {
            subject,
            ty: node.ty.clone(),
            layout: node.layout.clone()?,
            source: DecisionSource::Model(node.origin),
        })
    });
    laid.collect()
}

impl Lock {
    /// The decisions of a partitioned module and its plan.
    pub fn of(module: &Module, plan: &Plan, strategy: String) -> Self {
        let entry = |(number, entry): (usize, &Entry)| {
            let mut collectives: Vec<LockedCollectives> = Vec::new();
            for each in plan.collectives.iter().filter(|each| each.entry == number) {
                let axes = each.axes.iter().map(|axis| plan.mesh.axes[axis.index()].name.clone()).collect();
                let tally = LockedCollectives {
                    kind: each.kind,
                    axes,
                    bytes: each.bytes,
                    count: 1,
                    source: DecisionSource::Model(each.origin),
                };
                match collectives.iter_mut().find(|other| other.is_like(&tally)) {
                    Some(other) => other.count += 1,
                    None => collectives.push(tally),
                }
            }
            LockedEntry { name: entry.name.clone(), values: condensed(values(entry)), collectives }
        };
        Self {
            axes: module.placed_mesh().map_or(vec![], |mesh| mesh.axes.clone()),
            strategy,
            storage: condensed(stored(module)),
            entries: module.entries.iter().enumerate().map(entry).collect(),
        }
    }

    /// What the lock says of `subject`, a stored tensor or something in `entry`: by its own name, or else by its stem.
    pub fn decisions(&self, entry: &str, subject: &LockSubject, ty: &TensorType) -> Vec<&LockedLayout> {
        let listed = match subject {
            LockSubject::Param(_) | LockSubject::State(_) => &self.storage[..],
            _ => self.entries.iter().find(|own| own.name == entry).map_or(&[][..], |entry| &entry.values),
        };
        let about = |subject: &LockSubject| -> Vec<&LockedLayout> {
            listed.iter().filter(|laid| laid.subject == *subject && laid.ty == *ty).collect()
        };
        Some(about(subject)).filter(|own| !own.is_empty()).unwrap_or_else(|| about(&subject.stem()))
    }

    /// The layouts that the lock allows `subject`; with none, it does not know it.
    pub fn layouts(&self, entry: &str, subject: &LockSubject, ty: &TensorType) -> Vec<&Layout> {
        self.decisions(entry, subject, ty).into_iter().map(|laid| &laid.layout).collect()
    }
}

impl LockedCollectives {
    pub fn is_like(&self, other: &Self) -> bool {
        (self.kind, &self.axes, self.bytes) == (other.kind, &other.axes, other.bytes)
    }
}
