//! Chooses how each change of layout is carried out, by the cost model.

use super::itinerary::{Itinerary, Method};
use super::regular::{Shards, Stage, library_reduces, stages};
use super::reshard::{Roles, reduces_in_pieces};
use crate::cost::{self, Fabric, Rounds};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::rc::Rc;
use tg_ir::ids::AxisId;
use tg_ir::layout::{Layout, Mesh, Placement};
use tg_ir::plan::{CollectiveAlgorithm, LibraryOp};
use tg_ir::types::TensorType;
use tg_ir::units::{Bytes, Seconds};
use tg_topology::{Processor, Topology};

/// On more devices the library is used wherever it can be, since a plan that lists every peer grows too large.
const MOST_LISTED: usize = 64;
/// Each member of a group that relays has a program of its own, so only in groups this small is that done unasked.
const MOST_RELAYING: usize = 16;
/// A plain way gives way to an intricate one only for this gain: the library to a direct exchange, and either to a relay.
const WORTHWHILE: f64 = 0.9;
/// Padding may double what a library call moves, or bring it to this.
const HARMLESS: Bytes = Bytes(1 << 20);
const CHUNKS: [usize; 5] = [1, 2, 4, 8, 16];

/// The way of one change of layout that communicates.
#[derive(Clone, Debug)]
pub struct Route {
    pub stages: Vec<Stage>,
    pub algorithm: CollectiveAlgorithm,
    pub time: Seconds,
    /// The greater of the first device's shards before and after.
    pub bytes: Bytes,
    /// Whether that is the one after.
    pub grows: bool,
    /// If it is one exchange that spends most of its time on latency: what it must have in common with others to share it.
    pub bucket: Option<Bucket>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Bucket {
    pub axes: Vec<AxisId>,
    pub library: Option<LibraryOp>,
    pub dtype: tg_ir::types::DType,
    /// More than this gains little by sharing an exchange.
    pub capacity: Bytes,
}

pub struct Chooser<'a> {
    topology: &'a Topology,
    mesh: &'a Mesh,
    forced: Option<CollectiveAlgorithm>,
    fabrics: FxHashMap<Vec<AxisId>, Rc<Fabric>>,
    routes: FxHashMap<(TensorType, Layout, Layout), Option<Rc<Route>>>,
}

impl<'a> Chooser<'a> {
    pub fn new(topology: &'a Topology, mesh: &'a Mesh, forced: Option<CollectiveAlgorithm>) -> Self {
        Self { topology, mesh, forced, fabrics: FxHashMap::default(), routes: FxHashMap::default() }
    }

    pub fn is_on_gpus(&self) -> bool {
        let mut devices = self.topology.designs().flat_map(|(machine, _)| machine.devices());
        devices.all(|device| matches!(device.processor, Processor::Cuda { .. }))
    }

    fn fabric(&mut self, axes: &[AxisId]) -> Rc<Fabric> {
        let along = || Rc::new(Fabric::along(self.topology, self.mesh, axes));
        Rc::clone(self.fabrics.entry(axes.into()).or_insert_with(along))
    }

    /// None if the change leaves all data where it is.
    pub fn route(&mut self, ty: &TensorType, from: &Layout, to: &Layout) -> Option<Rc<Route>> {
        let key = (ty.clone(), from.clone(), to.clone());
        if let Some(known) = self.routes.get(&key) {
            return known.clone();
        }
        let route = self.work_out(ty, from, to).map(Rc::new);
        self.routes.entry(key).or_insert(route).clone()
    }

    fn work_out(&mut self, ty: &TensorType, from: &Layout, to: &Layout) -> Option<Route> {
        let (roles, mut stages) = (Roles::of(from, to), stages(from, to));
        if self.mesh.group_size(&roles.group) == 1 || ty.elements() == 0 {
            return None;
        }
        let [before, after] =
            [from, to].map(|it| Bytes(it.shard(&ty.shape, self.mesh, 0).elements() * ty.dtype.size()));
        let times: Vec<Seconds> = stages.iter_mut().map(|stage| self.choose(stage, ty)).collect();
        let slowest = stages.iter().zip(&times).max_by(|a, b| a.1.0.total_cmp(&b.1.0));
        let mut algorithm = slowest.map_or(CollectiveAlgorithm::Direct, |(stage, _)| stage.method.algorithm);
        let mut indirect = stages.iter().filter(|stage| stage.method.algorithm != CollectiveAlgorithm::Direct);
        let library = match indirect.next() {
            // One exchange does the work of all stages.
            None => {
                let (terms, sharers) = (self.mesh.group_size(&roles.reduced), self.mesh.group_size(&roles.shared));
                stages = vec![Stage { from: from.clone(), to: to.clone(), ..stages[0].clone() }];
                (!reduces_in_pieces(after, terms, sharers)).then_some(None)
            }
            Some(stage) => {
                algorithm = if algorithm == CollectiveAlgorithm::Direct { stage.method.algorithm } else { algorithm };
                let is_one_call = stage.axes == roles.group && algorithm == CollectiveAlgorithm::Library;
                let needs_kernel = !roles.reduced.is_empty() && !library_reduces(from.partial_reduction(), ty.dtype);
                (is_one_call && !needs_kernel).then_some(stage.operation)
            }
        };
        let (bytes, fabric) = (before.max(after), self.fabric(&roles.group));
        let bucket = library.and_then(|library| {
            let peers = self.mesh.group_size(&roles.group) - 1;
            let time = |bytes| {
                library.map_or_else(|| fabric.exchange_time(bytes, peers), |it| fabric.library_time(it, bytes).1)
            };
            let small =
                (10..=24).map(|power| Bytes(1 << power)).take_while(|&it| time(it) < time(Bytes(0)) * 2.0).last()?;
            let capacity = (small * 8).min(Bytes(32 << 20));
            (bytes <= small).then(|| Bucket { axes: roles.group.clone(), library, dtype: ty.dtype, capacity })
        });
        Some(Route { stages, algorithm, time: times.into_iter().sum(), bytes, grows: after > before, bucket })
    }

    /// Sets the method of a stage, and gives its time.
    fn choose(&mut self, stage: &mut Stage, ty: &TensorType) -> Seconds {
        let (mesh, size, element) = (self.mesh, self.mesh.group_size(&stage.axes), ty.dtype.size());
        if size == 1 || stage.axes.iter().all(|axis| stage.from.0[axis.index()] == Placement::Replicated) {
            return Seconds(0.0);
        }
        let fabric = self.fabric(&stage.axes);
        let Some(operation) = stage.operation else {
            return fabric.exchange_time(Bytes(stage.to.shard(&ty.shape, mesh, 0).elements() * element), size - 1);
        };
        let shards = Shards::of(stage, operation, &ty.shape, mesh, 0);
        let most = |all: &[tg_ir::layout::Shard]| all.iter().map(|shard| shard.elements()).max().unwrap_or(0);
        let bytes = Bytes(most(&shards.held).max(most(&shards.wanted)) * element);
        let [read, written] = operation.extents(ty.dtype, shards.row(), size);
        let padded = read.max(written);

        let dims = |layout: &Layout| -> Vec<usize> {
            let parts = stage.axes.iter().map(|axis| &layout.0[axis.index()]);
            parts.filter_map(|part| if let Placement::Split { dim, .. } = part { Some(*dim) } else { None }).collect()
        };
        let recuts = dims(&stage.from).iter().any(|dim| dims(&stage.to).contains(dim));
        let is_possible = !recuts && padded <= (bytes * 2).max(HARMLESS);
        let is_equal =
            [&shards.held, &shards.wanted].iter().all(|all| all.iter().all(|it| it.shape() == all[0].shape()));
        let is_plain = is_equal && (!operation.reduces() || library_reduces(stage.from.partial_reduction(), ty.dtype));
        let is_large = mesh.devices.len() > MOST_LISTED || size > MOST_RELAYING && !is_plain;
        let is_offered = self.is_on_gpus() && is_possible && (is_plain || is_large);
        let library =
            (Method { algorithm: CollectiveAlgorithm::Library, chunks: 1 }, fabric.library_time(operation, padded).1);

        let at_once = operation == LibraryOp::AllReduce && !reduces_in_pieces(bytes, size, size);
        let direct = match at_once {
            true => {
                fabric.exchange_time(bytes * (size as u64 - 1), size - 1)
                    + cost::launch_time(self.topology.device(mesh.devices[0]))
            }
            false => fabric.collective_time(operation, cost::Algorithm::Direct, bytes).unwrap_or_default(),
        };
        let mut best = (stage.method, direct);
        match self.forced {
            Some(CollectiveAlgorithm::Direct) => {}
            Some(CollectiveAlgorithm::Library) if is_possible => best = library,
            Some(algorithm) if algorithm != CollectiveAlgorithm::Library && size <= MOST_LISTED => {
                best = self.fastest(stage, &shards, element, &[algorithm]);
            }
            _ => {
                // A direct exchange that is uneven, such as a broadcast, is slower than the formula for even ones says.
                let may_relay = !(is_offered && is_large) && size <= MOST_RELAYING && size > 2 && !at_once && !recuts;
                let routed = may_relay.then(|| self.fastest(stage, &shards, element, &[CollectiveAlgorithm::Direct]).1);
                best.1 = routed.filter(|_| !is_equal).unwrap_or(direct);
                if is_offered && (is_large || best.1 > library.1 * WORTHWHILE) {
                    best = library;
                }
                if let Some(routed) = routed {
                    use CollectiveAlgorithm::*;
                    let relay =
                        self.fastest(stage, &shards, element, &[Hierarchical, Butterfly, Ring, DoubleBinaryTree, Tree]);
                    best = if relay.1 < Seconds(routed.0.min(best.1.0)) * WORTHWHILE { relay } else { best };
                }
            }
        }
        stage.method = best.0;
        best.1
    }

    /// The best of some algorithms that follow an itinerary, in the best number of chunks.
    fn fastest(
        &self,
        stage: &mut Stage,
        shards: &Shards,
        element: u64,
        algorithms: &[CollectiveAlgorithm],
    ) -> (Method, Seconds) {
        let mesh = self.mesh;
        let machine = |rank: usize| self.topology.locate(mesh.devices[rank]).machine;
        let (group, mut parties) = (mesh.group(0, &stage.axes), BTreeMap::<usize, Vec<usize>>::new());
        // Inside one machine, or with one member in each, the two levels of a hierarchy are made equal.
        let machines = group.iter().map(|&rank| machine(rank)).collect::<std::collections::BTreeSet<_>>().len();
        let is_flat = machines == 1 || machines == group.len();
        for (member, &rank) in group.iter().enumerate() {
            let party = if is_flat { member / ((group.len() - 1).isqrt() + 1) } else { machine(rank) };
            parties.entry(party).or_default().push(member);
        }
        stage.parties = parties.into_values().collect();

        let (blocks, rounds) = (shards.blocks(), Rounds::new(self.topology, mesh, &stage.axes));
        let has_one_root = |algorithm| match shards.operation {
            LibraryOp::AllReduce => {
                matches!(algorithm, CollectiveAlgorithm::Tree | CollectiveAlgorithm::DoubleBinaryTree)
            }
            _ => algorithm != CollectiveAlgorithm::Direct && blocks.iter().filter(|&&length| length > 0).count() == 1,
        };
        let methods = algorithms.iter().flat_map(|&algorithm| {
            CHUNKS[..if has_one_root(algorithm) { CHUNKS.len() } else { 1 }]
                .iter()
                .map(move |&chunks| Method { algorithm, chunks })
        });
        let timed = methods.map(|method| {
            let itinerary = Itinerary::new(shards.operation, method, &stage.parties, &blocks);
            let times = itinerary.rounds.iter().map(|round| {
                let messages = round.hops.chunk_by(|a, b| (a.from, a.to) == (b.from, b.to)).map(|hops| {
                    (
                        hops[0].from,
                        hops[0].to,
                        Bytes(hops.iter().map(|hop| itinerary.length(hop.parcel) * element).sum()),
                    )
                });
                // What is relayed is copied into place, and what is reduced passes through a kernel.
                let passes = u32::from(round.reduces) + u32::from(method.algorithm != CollectiveAlgorithm::Direct);
                rounds.time(messages, passes)
            });
            (method, times.sum::<Seconds>())
        });
        timed.min_by(|a, b| a.1.0.total_cmp(&b.1.0)).expect("there is an algorithm to choose")
    }
}
