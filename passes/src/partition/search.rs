//! The search over meshes.
//!
//! It solves one axis over each count of devices, and then divides the axes of the most promising meshes for as long as
//! that helps.

use super::duty::Duty;
use super::finalists::{Finalist, Judge, Merit, Solved};
use super::shapes::Shape;
use super::shortlist::Shortlist;
use super::trial::{Bench, GLANCE, Trial};
use super::{Family, Options, PartitionError};
use crate::cost::Fabric;
use std::collections::BTreeSet;
use std::sync::Arc;
use tg_ir::ids::DeviceId;
use tg_ir::layout::{Mesh, MeshAxis};
use tg_ir::module::Module;
use tg_ir::op::split_mix;
use tg_ir::units::{Bytes, Seconds};
use tg_topology::Topology;
use tg_topology::assignment::assign_devices;

/// With no more variables than these, two axes and three axes are solved together over all their ways.
const FEW_VARIABLES: [usize; 2] = [24, 8];
/// The axes of a mesh are divided again only if the last division saved this much of the time.
const WORTH_GOING_ON: f64 = 0.02;
/// Several devices can be somewhat more than that many times as fast as one, since they have more cache between them.
const MOST_SUPERLINEAR: f64 = 1.1;

struct Search<'a, 'p> {
    bench: Bench<'a>,
    devices: &'a [DeviceId],
    progress: &'p mut dyn FnMut(&[MeshAxis]),
    /// Best first.
    solved: Vec<Solved<'a>>,
    /// What tells apart the meshes that were tried.
    seen: BTreeSet<Vec<(usize, u64, Option<String>)>>,
}

/// The best few plans on `shapes` and their divisions, of which there is at least one.
pub fn search(
    module: Module,
    shapes: &[Shape],
    topology: &Topology,
    devices: &[DeviceId],
    options: &Options,
    progress: &mut dyn FnMut(&[MeshAxis]),
) -> Result<Vec<Finalist>, PartitionError> {
    let module = Arc::new(module);
    let bench = Bench::new(&module, topology, options);
    let mut search = Search { bench, devices, progress, solved: vec![], seen: BTreeSet::new() };
    let (widest, mut plain) = (&shapes[0], vec![]);
    let has_duties = !widest.duties.is_empty();
    match (options.steering.shape(shapes), options.scramble) {
        _ if has_duties => search.try_shape(widest, &[]),
        (Some(shape), _) => search.try_shape(&shape, &[]),
        (_, Some(seed)) => search.try_at_random(widest, seed),
        _ => {
            search.explore(shapes);
            // The simulator may rank a plain strategy higher than the solver would, so those compete as well.
            let has_plain = widest.declared.is_empty() && widest.devices() > 1;
            let families = [Family::DataParallel, Family::TensorParallel].into_iter().filter(|_| has_plain);
            plain = families.filter_map(|family| search.solve(widest, search.mesh(widest), family, &[])).collect();
        }
    }
    Judge { topology, options }.realise_best(&search.bench, &module, search.solved, plain)
}

/// Lays a shape onto devices, supposing that each axis is busier than the one before.
pub fn lay_out(shape: &Shape, topology: &Topology, devices: &[DeviceId]) -> Mesh {
    let traffic: Vec<Bytes> = (0..shape.axes.len()).map(|axis| Bytes(1 << (20 + 4 * axis.min(8)))).collect();
    Mesh { axes: shape.axes.clone(), devices: assign_devices(topology, devices, &shape.sizes(), &traffic) }
}

impl<'a> Search<'a, '_> {
    fn mesh(&self, shape: &Shape) -> Mesh {
        lay_out(shape, self.bench.topology, self.devices)
    }

    fn solve(&mut self, shape: &Shape, mesh: Mesh, family: Family, shortlists: &[Shortlist]) -> Option<Solved<'a>> {
        (self.progress)(&shape.axes);
        let mut trial = self.bench.trial(shape, mesh, family, shortlists)?;
        // A strategy has settled most of what takes memory, so the solver minds it only if the real arena overflows.
        let limit = if shape.duties.is_empty() { trial.capacity } else { Bytes(u64::MAX) };
        let solution = trial.solve(limit, GLANCE)?;
        tracing::debug!(
            mesh = %shape,
            ?family,
            solver_time = %Trial::time(&solution),
            solver_memory = %Bytes(solution.peak as u64),
            "solved a mesh"
        );
        Some(Solved { solution, trial })
    }

    /// Solves all axes together over all their ways if the graph is small. Otherwise it solves two at a time over their
    /// shortlists, the others staying as they are: as `settled` has them, or at first replicated.
    fn solve_free(&mut self, shape: &Shape, mesh: &Mesh, settled: &[Option<Shortlist>]) -> Option<Solved<'a>> {
        let axes = shape.axes.len();
        let wide = (0..axes).filter(|&axis| !matches!(shape.duty(axis), Duty::Stages | Duty::Data { .. })).count();
        if wide <= 1 || FEW_VARIABLES.get(axes - 2).is_some_and(|&few| self.bench.folded.variables.len() <= few) {
            return self.solve(shape, mesh.clone(), Family::Free, &[]);
        }
        let list = |axis: usize| match shape.duty(axis) {
            Duty::Stages | Duty::Data { .. } => Some(Shortlist::open(&self.bench)),
            _ => settled
                .get(axis)
                .cloned()
                .flatten()
                .or_else(|| Shortlist::promising(&mut self.bench, shape, mesh, axis)),
        };
        let lists: Vec<Shortlist> = (0..axes).map(list).collect::<Option<_>>()?;
        if wide == 2 || !settled.is_empty() {
            return self.solve(shape, mesh.clone(), Family::Free, &lists);
        }
        let mut best: Option<Solved<'a>> = None;
        for first in (0..axes).rev() {
            let list = |axis: usize| match &best {
                _ if axis == first || (axis + 1) % axes == first => lists[axis].clone(),
                Some(best) => Shortlist::settled(&self.bench, &best.trial, &best.solution, axis),
                None => Shortlist::replicated(&self.bench),
            };
            let solved = self.solve(shape, mesh.clone(), Family::Free, &(0..axes).map(list).collect::<Vec<_>>());
            best = solved.into_iter().chain(best).min_by_key(Solved::merit);
        }
        best
    }

    /// Solves a shape, unless one has been tried whose axes have the same sizes and links in another order.
    fn try_shape(&mut self, shape: &Shape, settled: &[Option<Shortlist>]) {
        let mesh = self.mesh(shape);
        let character = |axis| {
            let groups: Vec<Vec<DeviceId>> = mesh
                .groups(&[axis])
                .iter()
                .map(|ranks| ranks.iter().map(|&rank| mesh.devices[rank]).collect())
                .collect();
            let time =
                Fabric::new(self.bench.topology, &groups).exchange_time(Bytes(1 << 26), mesh.size(axis).max(2) - 1);
            (mesh.size(axis), time.0.to_bits(), shape.declared.first().map(|_| mesh.axes[axis.index()].name.clone()))
        };
        let mut characters: Vec<_> = mesh.axis_ids().map(character).collect();
        characters.sort();
        if self.seen.insert(characters) {
            let solved = self.solve_free(shape, &mesh, settled);
            if solved.is_none() {
                tracing::debug!(mesh = %shape, "dropped the mesh: no layouts on it keep the pins and the strategy");
            }
            self.solved.extend(solved);
            self.solved.sort_by_key(Solved::merit);
        } else {
            tracing::debug!(mesh = %shape, "dropped the mesh: it was tried already, perhaps with its axes swapped");
        }
    }

    fn try_at_random(&mut self, shape: &Shape, seed: u64) {
        let mut shape = shape.clone();
        for round in 0..2 {
            let divided = shape.divided();
            shape =
                divided.get(split_mix(seed, round) as usize % (divided.len() + 1)).map_or(shape, |each| each.1.clone());
        }
        self.try_shape(&shape, &[]);
    }

    fn explore(&mut self, shapes: &[Shape]) {
        // One device's time bounds that of any mesh from below.
        let alone = shapes.iter().find(|shape| shape.axes.is_empty()).and_then(|shape| {
            self.try_shape(shape, &[]);
            Some(Trial::time(&self.solved.first()?.solution))
        });
        let may_win = |this: &Self, shape: &Shape, scaling: f64| {
            let bound =
                Merit::new(0.0, alone.unwrap_or(Seconds(0.0)) * (1.0 / shape.devices() as f64 / scaling), shape);
            this.solved.first().is_none_or(|best| bound < best.merit())
        };
        for shape in shapes {
            // Fewer devices cannot hold what more could not.
            let overflows =
                |solved: &Solved<'_>| solved.trial.shape.devices() > shape.devices() && solved.merit().fullness > 2.0;
            if !may_win(self, shape, MOST_SUPERLINEAR) {
                tracing::debug!(mesh = %shape, "dropped the mesh: even perfect scaling would not win");
            } else if self.solved.iter().any(overflows) {
                tracing::debug!(mesh = %shape, "dropped the mesh: the model does not fit on more devices");
            } else {
                self.try_shape(shape, &[]);
            }
        }
        // Only a single axis can follow a user's weights.
        let has_weights = self.devices.iter().any(|&device| self.bench.topology.device(device).weight.is_some());
        let Some(best) = self.solved.first().filter(|_| !has_weights).map(|best| best.trial.shape.devices()) else {
            return;
        };
        let next = shapes.iter().rev().find(|shape| shape.devices() > best);
        let mut parents: Vec<Shape> = [shapes.first(), next, shapes.iter().find(|shape| shape.devices() == best)]
            .into_iter()
            .flatten()
            .cloned()
            .collect();
        while !parents.is_empty() {
            let (axes, before) = (parents[0].axes.len() + 1, self.solved[0].merit());
            let Solved { trial, solution } = &self.solved[0];
            let ways: Vec<_> = (0..trial.shape.axes.len())
                .map(|axis| Some(Shortlist::settled(&self.bench, trial, solution, axis)))
                .collect();
            for (at, shape) in parents.iter().flat_map(Shape::divided) {
                if may_win(self, &shape, 1.0) {
                    // A third axis comes from dividing one of the best mesh's two, and the other stays as it is.
                    let settled =
                        if axes > 2 { [&ways[..at], &[None, None], &ways[at + 1..]].concat() } else { vec![] };
                    self.try_shape(&shape, &settled);
                } else {
                    tracing::debug!(mesh = %shape, "dropped the mesh: even perfect scaling would not win");
                }
            }
            let (best, merit) = (&self.solved[0].trial.shape, self.solved[0].merit());
            let has_helped =
                best.axes.len() == axes && (merit.fullness > 1.0 || merit.slower_by(WORTH_GOING_ON) < before);
            parents = has_helped.then(|| best.clone()).into_iter().collect();
        }
    }
}
