//! The shapes of mesh that the search may try.

use super::PartitionError;
use super::duty::Duty;
use super::pins::Declared;
use std::collections::BTreeSet;
use tg_ir::ids::AxisId;
use tg_ir::layout::Mesh;
use tg_ir::layout::MeshAxis;
use tg_ir::module::{Module, ModuleMesh};

/// The search divides axes until a mesh has this many. A declared mesh may have more.
pub const MOST_AXES: usize = 3;
const MOST_DECLARED_AXES: usize = 32;
/// Up to this many devices, every count of them is tried.
const FEW_DEVICES: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape {
    pub axes: Vec<MeshAxis>,
    /// For each axis its place in the declared mesh, if there is one.
    pub declared: Vec<Declared>,
    /// For each axis what a strategy asks of it, if there is one.
    pub duties: Vec<Duty>,
}

/// As a mesh is declared: `{data: 2, model: 4}`.
impl std::fmt::Display for Shape {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let axes: Vec<String> = self.axes.iter().map(|axis| format!("{}: {}", axis.name, axis.size)).collect();
        write!(f, "{{{}}}", axes.join(", "))
    }
}

fn divisors(count: usize) -> impl DoubleEndedIterator<Item = usize> {
    (2..count).filter(move |&divisor| count.is_multiple_of(divisor))
}

impl Shape {
    fn free(sizes: &[usize]) -> Self {
        let axes = sizes
            .iter()
            .zip('a'..)
            .filter(|(size, _)| **size > 1)
            .map(|(&size, name)| MeshAxis { name: name.into(), size });
        Self { axes: axes.collect(), declared: vec![], duties: vec![] }
    }

    /// The shapes to start from, most devices first: the declared one, or one axis over each sensible count.
    pub fn first(module: &Module, available: usize, spread: bool) -> Result<Vec<Self>, PartitionError> {
        let Some(ModuleMesh::Declared { axes, origin }) = &module.mesh else {
            let is_sensible =
                |count: &usize| available <= FEW_DEVICES || count.is_power_of_two() || available.is_multiple_of(*count);
            let counts: BTreeSet<usize> =
                (if spread { available } else { 1 }..=available).filter(is_sensible).collect();
            return Ok(counts.into_iter().rev().map(|count| Self::free(&[count])).collect());
        };
        let sizes: Vec<usize> = axes.iter().map(|axis| axis.size).collect();
        let (declared, at) = (sizes.iter().product(), module.locate(*origin));
        if declared != available {
            return Err(PartitionError::MeshSize { at, declared, available });
        }
        if axes.len() > MOST_DECLARED_AXES {
            return Err(PartitionError::Axes { at, most: MOST_DECLARED_AXES });
        }
        let declared = (0..axes.len()).map(|axis| Declared { sizes: sizes.clone(), axis: AxisId::new(axis), inner: 1 });
        Ok(vec![Self { axes: axes.clone(), declared: declared.collect(), duties: vec![] }])
    }

    /// A shape whose axes have these names, sizes and duties. Those of size 1 are left out.
    pub fn with_duties(axes: [(&str, u64, Duty); 4]) -> Self {
        let axes = axes.into_iter().filter(|axis| axis.1 > 1);
        let (axes, duties) =
            axes.map(|(name, size, duty)| (MeshAxis { name: name.into(), size: size as usize }, duty)).unzip();
        Self { axes, declared: vec![], duties }
    }

    pub fn duty(&self, axis: usize) -> Duty {
        if self.axes[axis].name == Mesh::PIPELINE {
            Duty::Stages
        } else {
            self.duties.get(axis).copied().unwrap_or_default()
        }
    }

    pub fn sizes(&self) -> Vec<usize> {
        self.axes.iter().map(|axis| axis.size).collect()
    }

    /// How many more axes it has than were declared.
    pub fn divisions(&self) -> usize {
        self.declared.first().map_or(0, |declared| self.axes.len() - declared.sizes.len())
    }

    pub fn devices(&self) -> usize {
        self.sizes().iter().product()
    }

    /// Every shape that divides one axis of this one in two, with the number of that axis.
    pub fn divided(&self) -> Vec<(usize, Self)> {
        let splits =
            self.axes.iter().enumerate().flat_map(|(at, axis)| divisors(axis.size).map(move |inner| (at, inner)));
        splits
            .filter(|&(at, _)| self.axes.len() < MOST_AXES && self.duty(at) == Duty::Free)
            .map(|(at, inner)| (at, self.divide(at, inner)))
            .collect()
    }

    fn divide(&self, at: usize, inner: usize) -> Self {
        let mut shape = self.clone();
        let MeshAxis { name, size } = &self.axes[at];
        let halves =
            [(0, size / inner), (1, inner)].map(|(half, size)| MeshAxis { name: format!("{name}.{half}"), size });
        shape.axes.splice(at..=at, halves);
        let Some(declared) = self.declared.get(at) else { return Self::free(&shape.sizes()) };
        shape.declared.insert(at, Declared { inner: declared.inner * inner, ..declared.clone() });
        shape
    }
}
