//! Meshes, types, pins and layouts, printed and read.

use super::commas;
use super::tokens::{Read, Reader, name};
use crate::ids::AxisId;
use crate::layout::{IndexSet, Layout, Mesh, MeshAxis, Pin, Placement, ShardRanges};
use crate::types::TensorType;
use rustc_hash::FxHashSet;

/// The axes that cut one dimension.
fn dimension(mut axes: Vec<String>) -> String {
    match axes.len() {
        0 => "_".into(),
        1 => axes.remove(0),
        _ => format!("({})", axes.join(", ")),
    }
}

/// A pin as the source has it, such as `[(data, model), _, ?]`.
pub fn pin(pin: &Pin, axes: &[MeshAxis]) -> String {
    let axis = |id: &AxisId| axes.get(id.index()).map_or_else(|| format!("#{}", id.0), |axis| name(&axis.name));
    let part =
        |part: &Option<Vec<AxisId>>| part.as_ref().map_or("?".into(), |ids| dimension(ids.iter().map(axis).collect()));
    format!("[{}]", commas(pin.dims.iter().map(part)))
}

/// A layout of a tensor of `shape`, such as `[data, _] partial sum over model`. A cut that a pin could ask for is just
/// its axis; `model of 8` cuts every 8 positions so; any other lists its sets, as in `model{0..5, 3..7}`.
pub fn layout(layout: &Layout, shape: &[u64], mesh: &Mesh) -> String {
    if !layout.suits(shape, mesh) {
        return format!("{layout:?}");
    }
    let axis_name = |axis: AxisId| name(&mesh.axes[axis.index()].name);
    let dims = (0..shape.len()).map(|dim| {
        let cuts = layout.placements().filter_map(|(axis, part)| match part {
            Placement::Split { dim: split, cut } if *split == dim => Some((axis, cut)),
            _ => None,
        });
        let mut cuts: Vec<(AxisId, &ShardRanges)> = cuts.collect();
        let (mut outer, mut written) = (Vec::new(), Vec::new());
        while !cuts.is_empty() {
            let even = cuts.iter().position(|(_, cut)| **cut == ShardRanges::even(shape[dim], &outer, cut.0.len()));
            let (axis, cut) = cuts.remove(even.unwrap_or(0));
            written.push(axis_name(axis) + &if even.is_some() { String::new() } else { uneven(cut) });
            outer.push(cut.0.len());
        }
        dimension(written)
    });
    let partial =
        layout.placements().filter(|(_, part)| matches!(part, Placement::Partial(_))).map(|(axis, _)| axis_name(axis));
    let owed = layout
        .partial_reduction()
        .map_or(String::new(), |reduction| format!(" partial {reduction} over {}", commas(partial)));
    format!("[{}]{owed}", commas(dims))
}

/// Each `period` of `size` cut evenly.
fn repeated(size: u64, period: u64, ways: usize) -> ShardRanges {
    ShardRanges::even(period, &[], ways).map(|set| set.expand(size / period, 1))
}

fn uneven(cut: &ShardRanges) -> String {
    let period = cut.0[0].period();
    if period > 1 && *cut == repeated(cut.size(), period, cut.0.len()) {
        return format!(" of {period}");
    }
    let set = |set: &IndexSet| match set.as_interval() {
        Some(run) => format!("{run:?}"),
        None => {
            let runs = set.pattern().map(|run| format!("{run:?}")).collect::<Vec<_>>().join(" + ");
            if set.period() == set.size() { runs } else { format!("{runs} of {}", set.period()) }
        }
    };
    format!("{{{}}}", commas(cut.0.iter().map(set)))
}

impl Reader<'_> {
    /// The axes of a mesh, and its count of devices.
    pub fn axes(&mut self) -> Read<(Vec<MeshAxis>, u32)> {
        let axes = self.list("{}", |this| Ok(MeshAxis { name: this.name()?, size: this.labelled(":")? }))?;
        if axes.iter().map(|axis| &axis.name).collect::<FxHashSet<_>>().len() != axes.len() {
            return self.refuse("two axes of the mesh have one name");
        }
        let count = axes.iter().try_fold(1u32, |count, axis| count.checked_mul(axis.size.try_into().ok()?));
        let Some(count @ 1..) = count else { return self.refuse("a mesh has from 1 to 2^32 - 1 devices") };
        Ok((axes, count))
    }

    /// A colon and a type.
    pub fn ty(&mut self) -> Read<TensorType> {
        self.expect(":")?;
        let ty = TensorType { dtype: self.parsed("an element type")?, shape: self.numbers()? };
        if ty.is_within_limits() { Ok(ty) } else { self.refuse("a tensor has at most 16 dimensions and 2^48 elements") }
    }

    /// An axis that is not yet among those `used`.
    fn axis(&mut self, axes: &[MeshAxis], used: &mut Vec<AxisId>) -> Read<AxisId> {
        let name = self.name()?;
        match axes.iter().position(|axis| axis.name == name).map(AxisId::new) {
            None => self.refuse(format!("the mesh has no axis {name:?}")),
            Some(axis) if used.contains(&axis) => self.refuse(format!("the axis {name:?} is used twice")),
            Some(axis) => {
                used.push(axis);
                Ok(axis)
            }
        }
    }

    pub fn pin(&mut self, axes: &[MeshAxis]) -> Read<Pin> {
        let mut used = Vec::new();
        let dims = self.list("[]", |this| match () {
            () if this.take("?") => Ok(None),
            () if this.take("_") => Ok(Some(Vec::new())),
            () => this.group(|this| this.axis(axes, &mut used)).map(Some),
        })?;
        Ok(Pin { dims })
    }

    pub fn layout(&mut self, shape: &[u64], mesh: &Mesh) -> Read<Layout> {
        let (mut layout, mut used, mut dims) = (Layout::replicated(mesh), Vec::new(), shape.iter().enumerate());
        let wrong_rank = format!("the layout of a tensor of shape {shape:?} has one part for each dimension");
        self.list("[]", |this| {
            let Some((dim, &size)) = dims.next() else { return this.refuse(&wrong_rank) };
            let mut outer = Vec::new();
            let split = |this: &mut Self| {
                let axis = this.axis(&mesh.axes, &mut used)?;
                layout.0[axis.index()] = Placement::Split { dim, cut: this.cut(size, &outer, mesh.size(axis))? };
                outer.push(mesh.size(axis));
                Ok(())
            };
            if this.take("_") { Ok(()) } else { this.group(split).map(drop) }
        })?;
        if dims.next().is_some() {
            return self.refuse(wrong_rank);
        }
        if self.take("partial") {
            let reduction = self.parsed("`sum`, `max` or `min`")?;
            self.expect("over")?;
            for axis in self.separated(",", |this| this.axis(&mesh.axes, &mut used))? {
                layout.0[axis.index()] = Placement::Partial(reduction);
            }
        }
        Ok(layout)
    }

    /// An optional `of PERIOD`.
    fn period(&mut self, size: u64) -> Read<Option<u64>> {
        match self.take("of").then(|| self.number::<u64>()).transpose()? {
            Some(period) if !(1..=size).contains(&period) || !size.is_multiple_of(period) => {
                self.refuse(format!("the period {period} does not divide the size {size}"))
            }
            period => Ok(period),
        }
    }

    fn cut(&mut self, size: u64, outer: &[usize], ways: usize) -> Read<ShardRanges> {
        if self.peek() != "{" {
            let period = self.period(size)?;
            return Ok(
                period.map_or_else(|| ShardRanges::even(size, outer, ways), |period| repeated(size, period, ways))
            );
        }
        let sets = self.list("{}", |this| {
            let runs = this.separated("+", |this| Ok(this.number::<u64>()?..this.labelled("..")?))?;
            let period = this.period(size)?.unwrap_or(size);
            match runs.iter().find(|run| run.start > run.end || run.end > period) {
                Some(run) => this.refuse(format!("{run:?} is not a range within 0..{period}")),
                None => Ok(IndexSet::periodic(size, period.max(1), runs)),
            }
        })?;
        if sets.len() != ways {
            return self.refuse(format!("an axis of size {ways} needs as many sets, not {}", sets.len()));
        }
        Ok(sets.into_iter().collect())
    }
}
