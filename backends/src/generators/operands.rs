//! Where a CPU's matmul finds its operands: in their own buffers, or packed into scratch. Packing evaluates an operand, so
//! prologues, masks and transposes cost nothing later.

use super::point::{Lanes, Point};
use super::span::Span;
use crate::builder::{Array, Element, Space, Value};
use crate::maths;
use tg_ir::ids::ExprId;
use tg_ir::kernel::{Address, MatmulLoops, OperandPacking, PackedGemm};
use tg_ir::types::DType;

pub struct Operands<'a, 'k> {
    /// It is placed in the batch.
    pub point: Point<'k>,
    pub batch: Value<'k>,
    pub product: &'a MatmulLoops,
    pub config: &'a PackedGemm,
    /// The first operand's block, by rows; or, if it is read in place, the zeros that stand for a masked row.
    pub left: Array<'k>,
    /// The second operand's panel: a tile's columns for each step of the depth.
    pub right: Array<'k>,
}

/// Where a tile's rows are.
pub enum Rows<'k> {
    /// The first, and the distance to the next.
    Even(Array<'k>, i64),
    Each(Vec<Array<'k>>),
}

impl<'k> Rows<'k> {
    /// The element of each row at a constant distance from `step`.
    pub fn from(&self, step: Value<'k>) -> Box<dyn Fn(usize, u64) -> Value<'k> + 'k> {
        match *self {
            Self::Even(first, pitch) => {
                let first = first.at(step).anchored();
                Box::new(move |row, offset| first.at(row as i64 * pitch + offset as i64).load(1))
            }
            Self::Each(ref rows) => {
                let rows: Vec<Array> = rows.iter().map(|row| row.at(step)).collect();
                Box::new(move |row, offset| rows[row].at(offset).load(1))
            }
        }
    }
}

/// A panel, and the type of its elements.
#[derive(Clone, Copy)]
pub struct Panel<'k>(pub Array<'k>, pub DType);

impl<'k> Panel<'k> {
    pub fn at(self, offset: Value<'k>) -> Self {
        Self(self.0.at(offset), self.1)
    }

    pub fn vector(self, offset: u64, lanes: u32) -> Value<'k> {
        maths::widen(self.0.at(offset).load(lanes), self.1)
    }
}

impl<'k> Operands<'_, 'k> {
    fn address(&self, operand: usize) -> &'k Address {
        self.point.nest.plain_load(self.product.sides[operand].operand).expect("what is not packed is a load")
    }

    pub fn prepare_rows(&self, rows: Span<'_, 'k>, depth: Span<'_, 'k>) {
        if self.config.sources[0] != OperandPacking::InPlace {
            self.pack(0, [rows, depth], &|row, step| self.left.at(row * self.config.pitch() + step));
        } else if self.address(0).mask.is_some() {
            self.left.fill(self.config.pitch(), self.config.lanes, 0.0);
        }
    }

    /// Where `count` rows of a block are, from its row `first` and from a step of its depth on.
    pub fn rows(&self, [rows, depth]: [Span<'_, 'k>; 2], [first, step]: [Value<'k>; 2], count: u64) -> Rows<'k> {
        if self.config.sources[0] != OperandPacking::InPlace {
            return Rows::Even(self.left.at(first * self.config.pitch() + step), self.config.pitch() as i64);
        }
        let address = self.address(0);
        let row = |row: u64| {
            let mut point = self.point.at(rows.axis, rows.start + first + row).at(depth.axis, depth.start + step);
            let (own, zeros) = (point.first(address), self.left.pointer().reinterpret(Element::Pointer(Space::Global)));
            address.mask.map_or(own, |mask| Array::new(point.value(mask).select(own.pointer(), zeros), Element::F32))
        };
        match rows.axis.runs(&address.at)[..] {
            [run] if address.mask.is_none() => Rows::Even(row(0), run.stride),
            _ => Rows::Each((0..count).map(row).collect()),
        }
    }

    /// The panel at a column of a second operand that is stored in panels, from a step of the depth on.
    pub fn stored_panel(&self, step: Value<'k>, column: Value<'k>) -> Panel<'k> {
        let ([_, n, depth], width, buffer) = (self.product.extents(), self.config.tile[1], self.address(1).buffer);
        let dtype = self.point.nest.buffers[buffer].dtype;
        let all = Array::new(self.point.scope.buffers[buffer], Element::stored(dtype));
        Panel(all.at((self.batch * n.next_multiple_of(width) + column) * depth + step * width), dtype)
    }

    pub fn panel(&self, depth: Span<'_, 'k>, columns: Span<'_, 'k>) -> Panel<'k> {
        let (k, PackedGemm { lanes, tile: [_, width], block: [_, _, stretch], .. }) = (self.point.k, *self.config);
        match self.config.sources[1] {
            OperandPacking::InPlace => return self.stored_panel(depth.start, columns.start),
            OperandPacking::Widened => {
                let stored = self.stored_panel(depth.start, columns.start);
                k.for_range(0, depth.count * width, width, |line| {
                    let copy = |column| self.right.at(line).at(column).store(stored.at(line).vector(column, lanes));
                    (0..width).step_by(lanes as usize).for_each(copy);
                });
            }
            OperandPacking::AlongDepth | OperandPacking::AlongSide => {
                if !columns.axis.extent().is_multiple_of(width) {
                    // The columns past the end are never used, but what was in scratch could be slow to multiply.
                    k.when(columns.count.lt(width), || self.right.fill(width * stretch, lanes, 0.0));
                }
                self.pack(1, [depth, columns], &|step, column| self.right.at(step * width + column));
            }
        }
        Panel(self.right, DType::F32)
    }

    fn pack(&self, operand: usize, spans: [Span<'_, 'k>; 2], place: &dyn Fn(Value<'k>, Value<'k>) -> Array<'k>) {
        let transposes = (self.config.sources[operand] == OperandPacking::AlongDepth) == (operand == 1);
        pack(&self.point, self.product.sides[operand].operand, spans, self.config.lanes, transposes, place);
    }
}

/// Evaluates an expression over two spans, and stores it in vectors along the second. If it `transposes`, it reads vectors
/// along the first.
pub fn pack<'k>(
    point: &Point<'k>,
    expr: ExprId,
    [major, minor]: [Span<'_, 'k>; 2],
    lanes: u32,
    transposes: bool,
    place: &dyn Fn(Value<'k>, Value<'k>) -> Array<'k>,
) {
    /// A line of up to this many vectors is written out.
    const SHORT_LINE: u64 = 4;
    let read = |across: Span<'_, 'k>, line: Value<'k>, along: Span<'_, 'k>, offset: Value<'k>, vector: Lanes| {
        let mut point = point.at(across.axis, across.start + line).along(along.axis, along.start + offset, vector);
        point.vector(expr).padded(vector.active, lanes, 0.0)
    };
    if transposes {
        return point.k.for_range(0, minor.count, lanes.into(), |first| {
            major.for_vectors(lanes, |offset, vector| {
                let square = minor.read_transposed(first, lanes, |line| read(minor, line, major, offset, vector));
                (0..vector.active).zip(square).for_each(|(lane, value)| place(offset + lane, first).store(value));
            });
        });
    }
    let is_short = minor.size.is_multiple_of(lanes.into()) && minor.size <= SHORT_LINE * u64::from(lanes);
    let copy = |line, offset, vector| place(line, offset).store(read(major, line, minor, offset, vector));
    match is_short {
        true => minor.for_lines(major.count, lanes, copy),
        false => {
            point.k.for_each(major.count, |line| minor.for_vectors(lanes, |offset, vector| copy(line, offset, vector)))
        }
    }
}
