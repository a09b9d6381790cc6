//! Builds the partitioned nodes that take the place of one gradient's reduction, and keeps their error feedback.

use super::method::Compression;
use std::ops::Range;
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::{AxisId, StorageId, ValueId};
use tg_ir::layout::{Layout, Mesh, Placement};
use tg_ir::module::{Storage, StorageKind};
use tg_ir::op::{Elementwise, Op};
use tg_ir::types::{DType, Scalar, TensorType};

/// The names of the state that the compiler adds begin with this.
const INTERNAL_STATE_PREFIX: &str = "__";

/// A shape with a layout.
#[derive(Clone)]
pub struct ShardedShape {
    pub shape: Vec<u64>,
    pub layout: Layout,
}

impl ShardedShape {
    pub fn resized(&self, dim: usize, size: u64) -> Self {
        let mut resized = self.clone();
        resized.shape[dim] = size;
        resized
    }

    /// With `placement` on each axis that shards one of `dims`.
    pub fn unsharded(&self, dims: Range<usize>, placement: &Placement) -> Self {
        let mut unsharded = self.clone();
        for current in &mut unsharded.layout.0 {
            if matches!(current, Placement::Split { dim, .. } if dims.contains(dim)) {
                *current = placement.clone();
            }
        }
        unsharded
    }

    /// With more dimensions in front, which nothing shards.
    pub fn with_leading_dims(&self, leading: &[u64]) -> Self {
        let shape = [leading, &self.shape].concat();
        Self { shape, layout: self.layout_with_dims(|dim| dim + leading.len()) }
    }

    /// Without its first `count` dimensions, which nothing may shard.
    pub fn without_leading_dims(&self, count: usize) -> Self {
        Self { shape: self.shape[count..].into(), layout: self.layout_with_dims(|dim| dim - count) }
    }

    fn layout_with_dims(&self, renumbered: impl Fn(usize) -> usize) -> Layout {
        let mut layout = self.layout.clone();
        for placement in &mut layout.0 {
            if let Placement::Split { dim, .. } = placement {
                *dim = renumbered(*dim);
            }
        }
        layout
    }
}

/// The partial sums of a gradient, seen as one f32 tensor that has a leading dimension for each axis of the sum.
pub struct GradientStack {
    pub value: ValueId,
    pub shape: ShardedShape,
    /// The axes of the sum. Each shards one of the leading dimensions.
    pub axes: Vec<AxisId>,
    /// The dimension along which rows are scaled or sparsified: the gradient's longest that is not sharded.
    pub row_dim: usize,
}

impl GradientStack {
    /// How many leading dimensions it has.
    pub fn depth(&self) -> usize {
        self.axes.len()
    }

    pub fn row_length(&self) -> u64 {
        self.shape.shape[self.row_dim]
    }
}

/// State that the compiler has added, and its value when the call begins.
pub struct InternalState {
    pub storage: StorageId,
    pub value: ValueId,
}

/// A tensor that is about to be compressed, with the residual of the last step added.
pub struct ErrorFeedback {
    pub corrected: ValueId,
    /// Where what this step's compression loses must be written.
    pub residual: StorageId,
}

pub struct CompressionBuilder<'a> {
    pub graph: &'a mut Graph,
    pub storage: &'a mut Vec<Storage>,
    pub writes: &'a mut Vec<(StorageId, ValueId)>,
    pub mesh: &'a Mesh,
    /// The reshard that made the sum. The new nodes have its origin, name, phase and pipeline stage.
    pub replaced: &'a Node,
    pub compression: Compression,
}

impl CompressionBuilder<'_> {
    pub fn shape_of(&self, value: ValueId) -> ShardedShape {
        let Node { ty, layout, .. } = &self.graph[value];
        ShardedShape { shape: ty.shape.clone(), layout: layout.clone().expect("the module is partitioned") }
    }

    pub fn replicated(&self, shape: &[u64]) -> ShardedShape {
        ShardedShape { shape: shape.into(), layout: Layout::replicated(self.mesh) }
    }

    pub fn add_typed(&mut self, op: Op, operands: &[ValueId], dtype: DType, shape: &ShardedShape) -> ValueId {
        let ty = TensorType::new(dtype, shape.shape.clone());
        let layout = Some(shape.layout.clone());
        self.graph.push(Node { op, operands: operands.into(), ty, layout, ..self.replaced.clone() })
    }

    /// An op that keeps the element type of its first operand.
    pub fn add(&mut self, op: Op, operands: &[ValueId], shape: &ShardedShape) -> ValueId {
        self.add_typed(op, operands, self.graph[operands[0]].ty.dtype, shape)
    }

    /// A function whose result is like its first operand.
    pub fn map(&mut self, function: Elementwise, operands: &[ValueId]) -> ValueId {
        self.add(Op::Map(function), operands, &self.shape_of(operands[0]))
    }

    pub fn cast(&mut self, value: ValueId, dtype: DType) -> ValueId {
        if self.graph[value].ty.dtype == dtype {
            return value;
        }
        self.add_typed(Op::Map(Elementwise::Cast), &[value], dtype, &self.shape_of(value))
    }

    pub fn reshard(&mut self, value: ValueId, layout: &Layout) -> ValueId {
        let shape = self.shape_of(value);
        if shape.layout == *layout {
            return value;
        }
        self.add(Op::Reshard, &[value], &ShardedShape { layout: layout.clone(), ..shape })
    }

    fn constant(&mut self, number: Scalar, dtype: DType) -> ValueId {
        self.add_typed(Op::Constant(number.cast(dtype)), &[], dtype, &self.replicated(&[]))
    }

    pub fn f32_constant(&mut self, number: f64) -> ValueId {
        self.constant(Scalar::Float(number), DType::F32)
    }

    pub fn i64_constant(&mut self, number: u64) -> ValueId {
        self.constant(Scalar::Int(number as i64), DType::I64)
    }

    pub fn zeros(&mut self, shape: &ShardedShape) -> ValueId {
        let zero = self.f32_constant(0.0);
        self.add(Op::Map(Elementwise::Broadcast), &[zero], shape)
    }

    pub fn new_state(&mut self, dtype: DType, shape: &ShardedShape) -> InternalState {
        let storage = StorageId::new(self.storage.len());
        let number = self.storage.iter().filter(|stored| stored.name.starts_with(INTERNAL_STATE_PREFIX)).count();
        self.storage.push(Storage {
            name: format!("{INTERNAL_STATE_PREFIX}{}.{number}", self.compression),
            kind: StorageKind::State,
            ty: TensorType::new(dtype, shape.shape.clone()),
            origin: self.replaced.origin,
            pin: None,
            layout: Some(shape.layout.clone()),
        });
        InternalState { storage, value: self.add_typed(Op::Read(storage), &[], dtype, shape) }
    }

    pub fn write(&mut self, storage: StorageId, value: ValueId) {
        self.writes.push((storage, value));
    }

    /// Adds to an f32 value what compressing it lost in the last step.
    pub fn add_error_feedback(&mut self, value: ValueId) -> ErrorFeedback {
        let residual = self.new_state(DType::F32, &self.shape_of(value));
        let corrected = self.map(Elementwise::Add, &[value, residual.value]);
        ErrorFeedback { corrected, residual: residual.storage }
    }
}
