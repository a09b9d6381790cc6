//! Takes a partitioned module apart into **segments**: the graph of each site, as an entry of its own.
//!
//! A value that passes between segments is a **slot**, which they see as one more stored tensor. So the passes that follow
//! know nothing of turns or stages.

use super::moments::{Moment, Site, sites};
use super::turns::is_zeros;
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, BTreeSet};
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::{StorageId, ValueId};
use tg_ir::layout::Layout;
use tg_ir::microbatch::Carry;
use tg_ir::module::{Entry, Module, Storage, StorageKind};
use tg_ir::op::{Elementwise, Op};
use tg_ir::types::{DType, Scalar, TensorType};

pub struct Segmented {
    /// Its entries are the segments, and its stored tensors those of the source and then the slots.
    pub module: Module,
    /// For each of those entries, that of the source which it is part of, and its site.
    pub segments: Vec<(usize, Site)>,
    pub slots: Vec<Slot>,
    /// For each stored tensor of the source, the devices that have it.
    pub holders: Vec<BTreeSet<usize>>,
    /// For each entry of the source, the slot of each input and of each value that is fetched.
    pub ports: Vec<[Vec<usize>; 2]>,
}

#[derive(Clone, Debug, Default)]
pub struct Slot {
    /// That of the source.
    pub entry: usize,
    /// The site that writes it, or that adds to it. An input has none.
    pub maker: Option<Site>,
    /// The other sites that touch it.
    pub users: BTreeSet<Site>,
    /// Whether each turn has its own.
    pub is_per_turn: bool,
}

/// Whether a module has anything to take apart.
pub fn has_segments(module: &Module) -> bool {
    module.entries.iter().any(|entry| entry.micro_batching.is_some())
        || module.placed_mesh().is_some_and(|mesh| mesh.stages() > 1)
}

#[derive(Default)]
struct Segment {
    graph: Graph,
    writes: Vec<(StorageId, ValueId)>,
    /// The values of the source that it has.
    values: FxHashMap<ValueId, ValueId>,
    /// Its number of the turn.
    turn: Option<ValueId>,
}

struct Cutter<'a> {
    whole: &'a mut Segmented,
    source: &'a Graph,
    sites: Vec<Option<Site>>,
    segments: BTreeMap<Site, Segment>,
    slots: FxHashMap<ValueId, usize>,
    inputs: Vec<usize>,
    /// For each stored tensor, the last site that reads it.
    last_reads: FxHashMap<StorageId, Site>,
}

pub fn segmented(module: &Module) -> Segmented {
    let devices = module.placed_mesh().expect("the module is partitioned").stages();
    let homes = homes(module, devices);
    let mut whole = Segmented {
        module: Module {
            entries: vec![],
            files: module.files.clone(),
            mesh: module.mesh.clone(),
            storage: module.storage.clone(),
        },
        segments: vec![],
        slots: vec![],
        holders: homes.iter().map(|home| home.iter().copied().collect()).collect(),
        ports: vec![],
    };
    for (number, entry) in module.entries.iter().enumerate() {
        let home = |op: &Op| if let Op::Read(storage) = op { homes[storage.index()] } else { None };
        let (segments, slots, inputs, last_reads) = Default::default();
        let sites = sites(entry, devices, home);
        let mut cutter = Cutter { whole: &mut whole, source: &entry.graph, sites, segments, slots, inputs, last_reads };
        let outputs = cutter.cut(entry, devices, &homes);
        let Cutter { segments, inputs, .. } = cutter;
        whole.ports.push([inputs, outputs]);
        for (site, Segment { graph, writes, .. }) in segments {
            whole.segments.push((number, site));
            whole.module.entries.push(Entry {
                name: format!("{}, {site}", entry.name),
                graph,
                writes,
                ..Entry::default()
            });
        }
    }
    whole
}

/// For each stored tensor that some entry writes, the one device that has it. The others are wherever they are read.
fn homes(module: &Module, devices: usize) -> Vec<Option<usize>> {
    let mut homes = vec![None; module.storage.len()];
    for entry in &module.entries {
        for &(storage, value) in &entry.writes {
            homes[storage.index()].get_or_insert(entry.graph[value].stage as usize % devices);
        }
    }
    for (_, node) in module.entries.iter().flat_map(|entry| entry.graph.nodes()) {
        if let Op::Read(storage) = node.op {
            homes[storage.index()] = homes[storage.index()].map(|_| node.stage as usize % devices);
        }
    }
    homes
}

impl Cutter<'_> {
    /// Gives the slots of the outputs.
    fn cut(&mut self, entry: &Entry, devices: usize, homes: &[Option<usize>]) -> Vec<usize> {
        let (source, mesh) =
            (self.source, self.whole.module.placed_mesh().cloned().expect("the module is partitioned"));
        for (number, input) in entry.inputs.iter().enumerate() {
            let layout = Some(Layout::replicated(&mesh));
            let unused = Node { layout, ..Node::new(Op::Input(number), [], input.ty.clone(), input.origin) };
            let node = source.nodes().map(|(_, node)| node).find(|node| node.op == unused.op).unwrap_or(&unused);
            let slot = self.add_slot(node, Slot::default());
            self.inputs.push(slot);
        }
        for (value, node) in source.nodes() {
            match (self.sites[value.index()], &node.op) {
                (Some(site), Op::Carry(Carry::Accumulator)) => self.total(value, site),
                (Some(site), op) if !matches!(op, Op::Read(_)) && !self.is_added_in_place(value) => {
                    _ = self.fetch(value, site)
                }
                _ => {}
            }
        }
        let outputs = entry.fetched().map(|value| self.output(value, entry, devices)).collect();
        // A new value that is sent to its home may itself be an old one, so all are read before any is written.
        let home = |storage: StorageId| homes[storage.index()].expect("what is written has a home");
        let made = |this: &Self, value: ValueId| this.sites[value.index()].expect("what is written has a site");
        for &(_, value) in entry.writes.iter().filter(|write| source[write.1].op != Op::Carry(Carry::Accumulator)) {
            self.fetch(value, made(self, value));
        }
        for &(storage, value) in &entry.writes {
            let (device, read) = (home(storage), self.last_reads.get(&storage).copied());
            let moment =
                read.iter().map(|read| read.reaching(device)).fold(made(self, value).reaching(device), Moment::max);
            // The compiler's own state may change in every turn.
            let is_in_turn = matches!(made(self, value).moment, Moment::Turn(..))
                && source[value].op != Op::Carry(Carry::Accumulator);
            let site = if is_in_turn { made(self, value) } else { Site { moment, device } };
            // An old value is taken from its slot, since its own tensor may have been written by then.
            let new = if site == made(self, value) { self.fetch(value, site) } else { self.take(value, site) };
            self.segment(site).writes.push((storage, new));
        }
        outputs
    }

    fn output(&mut self, mut value: ValueId, entry: &Entry, devices: usize) -> usize {
        let source = self.source;
        while source[value].op == Op::Reshape {
            value = source[value].operands[0];
        }
        if self.sites[value.index()].is_none() {
            let (device, needed) = (source[value].stage as usize % devices, source.needed_by([value]));
            let first = if entry.micro_batching.is_some() { Moment::After(0) } else { Moment::Before(0) };
            let sources = self.sites.iter().zip(needed).filter_map(|(site, is_needed)| site.filter(|_| is_needed));
            let site = Site { moment: sources.map(|site| site.reaching(device)).fold(first, Moment::max), device };
            let (slot, own) =
                (self.add_slot(&source[value], Slot { maker: Some(site), ..Slot::default() }), self.fetch(value, site));
            self.write(site, slot, own);
            return slot;
        }
        self.slot(value)
    }

    fn segment(&mut self, site: Site) -> &mut Segment {
        self.segments.entry(site).or_default()
    }

    fn add_slot(&mut self, Node { op, ty, origin, name, layout, .. }: &Node, slot: Slot) -> usize {
        let name = name.as_deref().map_or_else(|| format!("result of {}", op.name()), Into::into);
        let (ty, origin, layout) = (ty.clone(), *origin, layout.clone());
        self.whole.module.storage.push(Storage { name, kind: StorageKind::State, ty, origin, pin: None, layout });
        self.whole.slots.push(Slot { entry: self.whole.ports.len(), ..slot });
        self.whole.slots.len() - 1
    }

    fn read(&mut self, site: Site, slot: usize) -> ValueId {
        let id = self.whole.storage_of(slot);
        self.touch(site, slot);
        let Storage { name, ty, origin, layout, .. } = self.whole.module.storage[id.index()].clone();
        self.segment(site).graph.push(Node {
            name: Some(name.into()),
            layout,
            ..Node::new(Op::Read(id), [], ty, origin)
        })
    }

    fn write(&mut self, site: Site, slot: usize, value: ValueId) {
        let id = self.whole.storage_of(slot);
        self.touch(site, slot);
        self.segment(site).writes.push((id, value));
    }

    fn touch(&mut self, site: Site, slot: usize) {
        let slot = &mut self.whole.slots[slot];
        slot.users.extend((slot.maker != Some(site)).then_some(site));
    }

    /// Appends an op whose result has the type, layout and origin of `like`.
    fn add(&mut self, site: Site, op: Op, operands: &[ValueId], like: &Node) -> ValueId {
        self.segment(site).graph.push(Node { op, operands: operands.into(), ..like.clone() })
    }

    /// The slot of a value that has a site.
    fn slot(&mut self, value: ValueId) -> usize {
        if let Some(&slot) = self.slots.get(&value) {
            return slot;
        }
        let site = self.sites[value.index()].expect("a value without a site needs no slot");
        let is_per_turn = matches!(site.moment, Moment::Turn(..));
        let slot = self.add_slot(&self.source[value], Slot { maker: Some(site), is_per_turn, ..Slot::default() });
        let own = self.fetch(value, site);
        self.write(site, slot, own);
        self.slots.insert(value, slot);
        slot
    }

    fn take(&mut self, value: ValueId, site: Site) -> ValueId {
        let known = self.segment(site).values.get(&value).copied();
        known.filter(|_| !matches!(self.source[value].op, Op::Read(_))).unwrap_or_else(|| {
            let slot = self.slot(value);
            let id = self.whole.storage_of(slot);
            let read = self.segment(site).graph.nodes().find(|(_, node)| node.op == Op::Read(id)).map(|read| read.0);
            read.unwrap_or_else(|| self.read(site, slot))
        })
    }

    /// A value as the segment of `site` has it.
    fn fetch(&mut self, value: ValueId, site: Site) -> ValueId {
        if let Some(&own) = self.segment(site).values.get(&value) {
            return own;
        }
        let (node, maker) = (&self.source[value], self.sites[value.index()]);
        let own = match node.op {
            Op::Input(number) => self.read(site, self.inputs[number]),
            Op::Read(storage) if maker.is_none_or(|maker| maker.device == site.device) => {
                self.whole.holders[storage.index()].insert(site.device);
                self.last_reads.entry(storage).and_modify(|last| *last = site.max(*last)).or_insert(site);
                self.add(site, node.op.clone(), &[], node)
            }
            Op::Carry(Carry::MicroBatchIndex) => self.turn(site, node),
            _ if maker.is_some_and(|maker| maker != site) => {
                let slot = self.slot(value);
                self.read(site, slot)
            }
            _ => {
                let operands: Vec<ValueId> = node.operands.iter().map(|&operand| self.fetch(operand, site)).collect();
                self.add(site, node.op.clone(), &operands, node)
            }
        };
        self.segment(site).values.insert(value, own);
        own
    }

    fn number(&mut self, site: Site, number: Scalar, like: &Node) -> ValueId {
        let (ty, layout) =
            (TensorType::new(like.ty.dtype, []), self.whole.module.placed_mesh().map(Layout::replicated));
        let op = Op::Constant(number.cast(ty.dtype.widened()));
        self.segment(site).graph.push(Node { layout, ..Node::new(op, [], ty, like.origin) })
    }

    /// A slot that is `zero` before the first turn, and that `site` reads and writes in each. Gives its old value too.
    fn running(&mut self, site: Site, zero: Scalar, like: &Node) -> (usize, ValueId) {
        let slot = self.add_slot(like, Slot { maker: Some(site), ..Slot::default() });
        let clearing = Site { moment: Moment::Clearing, ..site };
        let zero = self.number(clearing, zero, like);
        let zeros = self.add(clearing, Op::Map(Elementwise::Broadcast), &[zero], like);
        self.write(clearing, slot, zeros);
        (slot, self.read(site, slot))
    }

    /// Each segment counts its own calls.
    fn turn(&mut self, site: Site, node: &Node) -> ValueId {
        self.segment(site).turn.unwrap_or_else(|| {
            let (slot, turn) = self.running(site, Scalar::Int(0), node);
            let one = self.number(site, Scalar::Int(1), node);
            let next = self.add(site, Op::Map(Elementwise::Add), &[turn, one], node);
            self.write(site, slot, next);
            *self.segment(site).turn.insert(turn)
        })
    }

    /// Whether a value is a scatter into zeros that only a total uses, so that it can scatter into the total instead.
    fn is_added_in_place(&self, value: ValueId) -> bool {
        let (source, node) = (self.source, &self.source[value]);
        let is_total = |user: ValueId| {
            source[user].op == Op::Carry(Carry::Accumulator)
                && source[user].layout == node.layout
                && self.sites[user.index()] == self.sites[value.index()]
        };
        matches!(node.op, Op::Scatter { .. })
            && is_zeros(source, node.operands[0])
            && source[node.operands[0]].layout == node.layout
            && source.users(value).map(is_total).eq([true])
    }

    fn total(&mut self, value: ValueId, site: Site) {
        let (source, node) = (self.source, &self.source[value]);
        let term = node.operands[0];
        // A sum from -0.0 copies the bits of a lone term. A scatter in place leaves some rows as they start.
        let zero = Scalar::Float(if self.is_added_in_place(term) { 0.0 } else { -0.0 });
        let (slot, old) = self.running(site, zero, node);
        let widened = |this: &mut Self, value: ValueId| {
            let (own, ty) = (this.fetch(value, site), TensorType::new(node.ty.dtype, source[value].ty.shape.clone()));
            let wide = Node { ty, ..source[value].clone() };
            if wide.ty == source[value].ty { own } else { this.add(site, Op::Map(Elementwise::Cast), &[own], &wide) }
        };
        let new = if self.is_added_in_place(term) {
            let operands = [old, self.fetch(source[term].operands[1], site), widened(self, source[term].operands[2])];
            self.add(site, source[term].op.clone(), &operands, node)
        } else {
            let step = if node.ty.dtype == DType::Bool { Elementwise::Or } else { Elementwise::Add };
            let operands = [old, widened(self, term)];
            self.add(site, Op::Map(step), &operands, node)
        };
        self.write(site, slot, new);
        self.slots.insert(value, slot);
    }
}

impl Segmented {
    pub fn storage_of(&self, slot: usize) -> StorageId {
        StorageId::new(self.holders.len() + slot)
    }

    pub fn slot_of(&self, storage: StorageId) -> Option<usize> {
        storage.index().checked_sub(self.holders.len())
    }
}
