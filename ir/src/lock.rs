//! The decisions of a plan, kept so that a later search can be held to them. `docs/inspecting.md` describes the file.
//!
//! A lock names no line of the source and no value inside an entry, so it outlives edits that change no decision.

use crate::graph::{Node, Origin};
use crate::layout::{CollectiveKind, Layout, MeshAxis};
use crate::module::{Entry, Module, Storage, StorageKind};
use crate::op::Op;
use crate::spelling::stem;
use crate::types::TensorType;
use crate::units::Bytes;
use rustc_hash::{FxHashMap, FxHashSet};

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

/// Writes tensors that differ only in the numbers in their names, as those of a model's layers do, as one, and drops
/// what is then repeated.
pub(crate) fn merge_layers(decisions: Vec<LockedLayout>) -> Vec<LockedLayout> {
    let mut by_stem: FxHashMap<LockSubject, Vec<&LockedLayout>> = FxHashMap::default();
    for decision in &decisions {
        by_stem.entry(decision.subject.stem()).or_default().push(decision);
    }
    // A stem may stand for its tensors only if they all agree.
    by_stem.retain(|_, family| {
        let first = family[0];
        family.len() > 1 && family.iter().all(|other| other.ty == first.ty && other.layout == first.layout)
    });

    let mut seen = FxHashSet::default();
    let mut merged = Vec::new();
    for decision in &decisions {
        let stem = decision.subject.stem();
        let subject = if by_stem.contains_key(&stem) { stem } else { decision.subject.clone() };
        if seen.insert((subject.clone(), &decision.ty, &decision.layout)) {
            merged.push(LockedLayout { subject, ..decision.clone() });
        }
    }
    merged
}

/// The layout of every param and state of a partitioned module.
pub fn storage_layouts(module: &Module) -> Vec<LockedLayout> {
    let mut decisions = Vec::new();
    for storage in &module.storage {
        // A tensor that no entry uses has no layout.
        let Some(layout) = &storage.layout else { continue };
        decisions.push(LockedLayout {
            subject: LockSubject::stored(storage),
            ty: storage.ty.clone(),
            layout: layout.clone(),
            source: DecisionSource::Model(storage.origin),
        });
    }
    decisions
}

/// The layout of every input, op and output of a partitioned entry.
pub fn value_layouts(entry: &Entry) -> Vec<LockedLayout> {
    let mut decisions = Vec::new();
    for (_, node) in entry.graph.nodes() {
        let subject = match &node.op {
            // The layouts of these follow from other decisions.
            Op::Read(_) | Op::Constant(_) | Op::Reshard => continue,
            Op::Input(input) => LockSubject::Input(entry.inputs[*input].name.clone()),
            op => LockSubject::Op(op.name()),
        };
        decisions.extend(LockedLayout::of_node(subject, node));
    }
    for (name, value) in &entry.outputs {
        decisions.extend(LockedLayout::of_node(LockSubject::Output(name.clone()), &entry.graph[*value]));
    }
    decisions
}

impl LockedLayout {
    fn of_node(subject: LockSubject, node: &Node) -> Option<Self> {
        let layout = node.layout.clone()?;
        Some(Self { subject, ty: node.ty.clone(), layout, source: DecisionSource::Model(node.origin) })
    }
}

impl Lock {
    /// What the lock says of `subject`, a stored tensor or something in `entry`: by its own name, or else by its stem.
    pub fn decisions(&self, entry: &str, subject: &LockSubject, ty: &TensorType) -> Vec<&LockedLayout> {
        let listed: &[LockedLayout] = match subject {
            LockSubject::Param(_) | LockSubject::State(_) => &self.storage,
            _ => self.entries.iter().find(|locked| locked.name == entry).map_or(&[], |locked| &locked.values),
        };
        let by_name = decisions_about(listed, subject, ty);
        if by_name.is_empty() { decisions_about(listed, &subject.stem(), ty) } else { by_name }
    }

    /// The layouts that the lock allows `subject`; with none, it does not know it.
    pub fn layouts(&self, entry: &str, subject: &LockSubject, ty: &TensorType) -> Vec<&Layout> {
        self.decisions(entry, subject, ty).into_iter().map(|decision| &decision.layout).collect()
    }
}

fn decisions_about<'a>(listed: &'a [LockedLayout], subject: &LockSubject, ty: &TensorType) -> Vec<&'a LockedLayout> {
    listed.iter().filter(|decision| decision.subject == *subject && decision.ty == *ty).collect()
}

impl LockedCollectives {
    /// Whether the two are of one kind, group and size, whatever their counts.
    pub fn is_like(&self, other: &Self) -> bool {
        self.kind == other.kind && self.axes == other.axes && self.bytes == other.bytes
    }
}
