//! Meshes, types, pins and layouts, printed and read.

use super::commas;
use super::tokens::{TextResult, TokenReader, quote_name};
use crate::ids::AxisId;
use crate::layout::{IndexSet, Layout, Mesh, MeshAxis, Pin, Placement, ShardRanges};
use crate::types::TensorType;
use rustc_hash::FxHashSet;

/// `{data: 2, model: 4}`.
pub(super) fn mesh_axes(axes: &[MeshAxis]) -> String {
    let axes = axes.iter().map(|axis| format!("{}: {}", quote_name(&axis.name), axis.size));
    format!("{{{}}}", commas(axes))
}

/// The axes that split one dimension.
fn axis_group(mut axes: Vec<String>) -> String {
    match axes.len() {
        0 => "_".into(),
        1 => axes.remove(0),
        _ => format!("({})", axes.join(", ")),
    }
}

/// An axis that the mesh lacks shows its number, since a module that is not valid is printed too.
fn axis_name(id: AxisId, axes: &[MeshAxis]) -> String {
    match axes.get(id.index()) {
        Some(axis) => quote_name(&axis.name),
        None => format!("#{}", id.0),
    }
}

/// A pin as the source has it, such as `[(data, model), _, ?]`.
pub fn pin(pin: &Pin, axes: &[MeshAxis]) -> String {
    let dims = pin.dims.iter().map(|dim| match dim {
        Some(ids) => axis_group(ids.iter().map(|&id| axis_name(id, axes)).collect()),
        None => "?".into(),
    });
    format!("[{}]", commas(dims))
}

/// A layout of a tensor of `shape`, such as `[data, _] partial sum over model`. A split that a pin could ask for is just
/// its axis; `model of 8` splits every 8 positions so; any other lists its sets, as in `model{0..5, 3..7}`.
pub fn layout(layout: &Layout, shape: &[u64], mesh: &Mesh) -> String {
    if !layout.suits(shape, mesh) {
        return format!("{layout:?}");
    }
    let dims = shape.iter().enumerate().map(|(dim, &size)| dimension_splits(layout.splits(dim), size, mesh));
    let mut text = format!("[{}]", commas(dims));
    if let Some(reduction) = layout.partial_reduction() {
        let partial = layout.placements().filter(|(_, placement)| matches!(placement, Placement::Partial(_)));
        let axes = commas(partial.map(|(axis, _)| axis_name(axis, &mesh.axes)));
        text += &format!(" partial {reduction} over {axes}");
    }
    text
}

/// The splits of one dimension of `size`, outermost first.
fn dimension_splits(mut splits: Vec<(AxisId, &ShardRanges)>, size: u64, mesh: &Mesh) -> String {
    // A layout does not say which axis is the outer one. So take next any that is an even split inside those before it.
    let mut outer_sizes = Vec::new();
    let mut texts = Vec::new();
    while !splits.is_empty() {
        let even =
            splits.iter().position(|(_, ranges)| **ranges == ShardRanges::even(size, &outer_sizes, ranges.0.len()));
        let (axis, ranges) = splits.remove(even.unwrap_or(0));
        let mut text = axis_name(axis, &mesh.axes);
        if even.is_none() {
            text += &uneven_suffix(ranges);
        }
        texts.push(text);
        outer_sizes.push(ranges.0.len());
    }
    axis_group(texts)
}

/// The ranges that split each `period` of `size` evenly: a block-cyclic distribution.
fn block_cyclic(size: u64, period: u64, axis_size: usize) -> ShardRanges {
    ShardRanges::even(period, &[], axis_size).map(|set| set.expand(size / period, 1))
}

/// What follows the name of an axis whose split is not the even one.
fn uneven_suffix(ranges: &ShardRanges) -> String {
    let period = ranges.0[0].period();
    if period > 1 && *ranges == block_cyclic(ranges.size(), period, ranges.0.len()) {
        return format!(" of {period}");
    }
    format!("{{{}}}", commas(ranges.0.iter().map(index_set)))
}

/// `0..5`, `0..2 + 4..5`, or `0..2 of 4`.
fn index_set(set: &IndexSet) -> String {
    if let Some(run) = set.as_interval() {
        return format!("{run:?}");
    }
    let runs = set.pattern().map(|run| format!("{run:?}")).collect::<Vec<_>>().join(" + ");
    if set.period() == set.size() { runs } else { format!("{runs} of {}", set.period()) }
}

pub(super) struct ParsedMeshAxes {
    pub axes: Vec<MeshAxis>,
    /// The product of their sizes.
    pub device_count: u32,
}

impl TokenReader<'_> {
    pub fn mesh_axes(&mut self) -> TextResult<ParsedMeshAxes> {
        let axes = self.list("{}", |reader| Ok(MeshAxis { name: reader.name()?, size: reader.labelled(":")? }))?;
        let names: FxHashSet<&String> = axes.iter().map(|axis| &axis.name).collect();
        if names.len() != axes.len() {
            return self.refuse("two axes of the mesh have one name");
        }
        let product = axes.iter().try_fold(1u32, |count, axis| count.checked_mul(axis.size.try_into().ok()?));
        let Some(device_count @ 1..) = product else { return self.refuse("a mesh has from 1 to 2^32 - 1 devices") };
        Ok(ParsedMeshAxes { axes, device_count })
    }

    /// A colon and a type.
    pub fn ty(&mut self) -> TextResult<TensorType> {
        self.expect(":")?;
        let ty = TensorType { dtype: self.parsed("an element type")?, shape: self.numbers()? };
        if !ty.is_within_limits() {
            return self.refuse("a tensor has at most 16 dimensions and 2^48 elements");
        }
        Ok(ty)
    }

    /// An axis that is not yet among those `used`, to which it is added.
    fn unused_axis(&mut self, axes: &[MeshAxis], used: &mut Vec<AxisId>) -> TextResult<AxisId> {
        let name = self.name()?;
        let Some(axis) = axes.iter().position(|axis| axis.name == name).map(AxisId::new) else {
            return self.refuse(format!("the mesh has no axis {name:?}"));
        };
        if used.contains(&axis) {
            return self.refuse(format!("the axis {name:?} is used twice"));
        }
        used.push(axis);
        Ok(axis)
    }

    pub fn pin(&mut self, axes: &[MeshAxis]) -> TextResult<Pin> {
        let mut used = Vec::new();
        let dims = self.list("[]", |reader| {
            if reader.take("?") {
                Ok(None)
            } else if reader.take("_") {
                Ok(Some(Vec::new()))
            } else {
                reader.group(|reader| reader.unused_axis(axes, &mut used)).map(Some)
            }
        })?;
        Ok(Pin { dims })
    }

    pub fn layout(&mut self, shape: &[u64], mesh: &Mesh) -> TextResult<Layout> {
        let wrong_rank = format!("the layout of a tensor of shape {shape:?} has one part for each dimension");
        let mut layout = Layout::replicated(mesh);
        let mut used = Vec::new();
        let mut dims = shape.iter().enumerate();
        self.list("[]", |reader| {
            let Some((dim, &size)) = dims.next() else { return reader.refuse(&wrong_rank) };
            for (axis, ranges) in reader.dimension_splits(size, mesh, &mut used)? {
                layout.0[axis.index()] = Placement::Split { dim, ranges };
            }
            Ok(())
        })?;
        if dims.next().is_some() {
            return self.refuse(wrong_rank);
        }
        if self.take("partial") {
            let reduction = self.parsed("`sum`, `max` or `min`")?;
            self.expect("over")?;
            for axis in self.separated(",", |reader| reader.unused_axis(&mesh.axes, &mut used))? {
                layout.0[axis.index()] = Placement::Partial(reduction);
            }
        }
        Ok(layout)
    }

    fn dimension_splits(
        &mut self,
        size: u64,
        mesh: &Mesh,
        used: &mut Vec<AxisId>,
    ) -> TextResult<Vec<(AxisId, ShardRanges)>> {
        if self.take("_") {
            return Ok(Vec::new());
        }
        let mut outer_sizes = Vec::new();
        self.group(|reader| {
            let axis = reader.unused_axis(&mesh.axes, used)?;
            let ranges = reader.shard_ranges(size, &outer_sizes, mesh.size(axis))?;
            outer_sizes.push(mesh.size(axis));
            Ok((axis, ranges))
        })
    }

    /// What follows the name of an axis, which for an even split is nothing.
    fn shard_ranges(&mut self, size: u64, outer_sizes: &[usize], axis_size: usize) -> TextResult<ShardRanges> {
        if self.peek() != "{" {
            return Ok(match self.period(size)? {
                Some(period) => block_cyclic(size, period, axis_size),
                None => ShardRanges::even(size, outer_sizes, axis_size),
            });
        }
        let sets = self.list("{}", |reader| reader.index_set(size))?;
        if sets.len() != axis_size {
            return self.refuse(format!("an axis of size {axis_size} needs as many sets, not {}", sets.len()));
        }
        Ok(sets.into_iter().collect())
    }

    fn index_set(&mut self, size: u64) -> TextResult<IndexSet> {
        let runs = self.separated("+", |reader| Ok(reader.number::<u64>()?..reader.labelled("..")?))?;
        let period = self.period(size)?.unwrap_or(size);
        if let Some(run) = runs.iter().find(|run| run.start > run.end || run.end > period) {
            return self.refuse(format!("{run:?} is not a range within 0..{period}"));
        }
        Ok(IndexSet::periodic(size, period.max(1), runs))
    }

    /// An optional `of PERIOD`.
    fn period(&mut self, size: u64) -> TextResult<Option<u64>> {
        if !self.take("of") {
            return Ok(None);
        }
        let period: u64 = self.number()?;
        if !(1..=size).contains(&period) || !size.is_multiple_of(period) {
            return self.refuse(format!("the period {period} does not divide the size {size}"));
        }
        Ok(Some(period))
    }
}
