//! Finds the elements that a point's lanes address, and the cheapest access that reaches them.

use super::point::{Cursor, Lanes, Point};
use crate::builder::{Array, Element, Value};
use tg_ir::kernel::{Address, Affine, LoopRole, StridedRun};

/// An affine function at a vector of points: a scalar, plus what differs from lane to lane.
struct Offset<'k> {
    base: Value<'k>,
    spread: Spread<'k>,
}

enum Spread<'k> {
    /// The lane's number times a stride.
    Even(i64),
    Uneven(Value<'k>),
}

/// The order in which the lanes of a value lie in an array.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Order {
    Forward,
    Backward,
    /// At every other element. Only a load has it.
    Alternate,
    /// All at one element, under a mask for each lane. Only a load has it.
    Together,
}

/// The elements of one load or store.
pub struct Place<'k> {
    array: Array<'k>,
    /// The lanes of the value, and how many of them are accessed.
    lanes: Lanes,
    order: Order,
    mask: Option<Value<'k>>,
}

impl<'k> Place<'k> {
    pub fn load(&self) -> Value<'k> {
        let Lanes { count, active } = self.lanes;
        match self.order {
            Order::Forward => self.array.load_where(active, self.mask).padded(active, count, 0),
            Order::Backward => self.array.load_where(count, self.mask).pick((0..count).rev()),
            Order::Together => {
                let loaded = self.array.load_where(1, self.mask.map(Value::any));
                self.mask.map_or(loaded, |mask| mask.select(loaded, 0))
            }
            Order::Alternate => {
                // The second half starts one element early, so that it ends with the last lane's.
                let [low, high] = [0, count - 1].map(|start| self.array.at(start).load_where(count, self.mask));
                low.shuffle(high, (0..count).map(|lane| 2 * lane + u32::from(2 * lane >= count)))
            }
        }
    }

    pub fn store(&self, value: Value<'k>) {
        let Lanes { count, active } = self.lanes;
        let lanes = (0..active).map(|lane| if self.order == Order::Backward { count - 1 - lane } else { lane });
        self.array.store_where(value.splat(count).pick(lanes), self.mask);
    }
}

/// The sum over `runs` of the digit of `position` times the stride, in `element`.
fn displacement<'k>(runs: &[StridedRun], position: Value<'k>, element: Element) -> Value<'k> {
    // Division by a constant takes a product of twice the width.
    let short = runs.len() > 1 && narrowest(runs.iter().map(|run| run.extent).product()) == Element::I32;
    let mut above = if short { position.to(Element::I32) } else { position };
    let mut sum = position.k.constant(element.lanes(1), 0);
    for (number, run) in runs.iter().enumerate() {
        let outermost = number + 1 == runs.len();
        if run.stride != 0 {
            sum = sum + (if outermost { above } else { above % run.extent }).to(element) * run.stride;
        }
        above = if outermost { above } else { above / run.extent };
    }
    sum
}

/// I32 if that holds any offset within `reach`: vectors of it take half the registers, and gather twice as much.
fn narrowest(reach: u64) -> Element {
    if reach < 1 << 30 { Element::I32 } else { Element::I64 }
}

impl<'k> Point<'k> {
    /// The base has `element`, and leaves out the constant.
    fn offset(&self, at: &Affine, element: Element) -> Offset<'k> {
        let mut offset = Offset { base: self.k.constant(element.lanes(1), 0), spread: Spread::Even(0) };
        for Cursor { axis, position, lanes } in &self.cursors {
            let runs = axis.runs(at);
            if let Some(stride) = axis.stride(at, lanes.count) {
                offset.base = offset.base + displacement(&runs, *position, element);
                offset.spread = if lanes.count > 1 { Spread::Even(stride) } else { offset.spread };
            } else {
                let positions = position.to(narrowest(axis.extent()));
                let positions = positions + self.k.ramp(positions.ty.element.lanes(lanes.count));
                let reach = runs.iter().map(|run| run.stride.unsigned_abs().saturating_mul(run.extent));
                let element = narrowest(reach.fold(0, u64::saturating_add));
                offset.spread = Spread::Uneven(displacement(&runs, positions, element));
            }
        }
        offset
    }

    fn lane_offsets(&self, spread: Spread<'k>) -> Value<'k> {
        let lanes = self.lanes().count;
        match spread {
            Spread::Even(stride) => {
                self.k.ramp(narrowest(stride.unsigned_abs().saturating_mul(lanes.into())).lanes(lanes)) * stride
            }
            Spread::Uneven(offsets) => offsets,
        }
    }

    /// The value of `at` in `element`: a scalar if it is the same in all lanes.
    pub fn affine(&self, at: &Affine, element: Element) -> Value<'k> {
        match self.offset(at, element) {
            Offset { base, spread: Spread::Even(0) } => base + at.offset,
            Offset { base, spread } => base + at.offset + self.lane_offsets(spread).to(element),
        }
    }

    /// The elements from the address of the first lane on, leaving out any lookup, and where the other lanes are.
    fn start(&self, address: &Address) -> (Array<'k>, Spread<'k>) {
        let Offset { base, spread } = self.offset(&address.at, self.k.index(0).ty.element);
        let element = Element::stored(self.nest.buffers[address.buffer].dtype);
        (Array::new(self.scope.buffers[address.buffer], element).at(base).at(address.at.offset), spread)
    }

    /// The elements from the first lane's on, for an address without a lookup. The point may lie outside its loops.
    pub fn first(&self, address: &Address) -> Array<'k> {
        self.start(address).0.aligned(self.nest.buffers[address.buffer].dtype.size() as u32)
    }

    /// The low bits that are zero in `others`, in the count of lanes, and in the first lane of a contiguous `at`.
    pub fn aligned_bits(&self, at: &Affine, others: impl IntoIterator<Item = i64>) -> u32 {
        let strides = self.cursors.iter().flat_map(|cursor| {
            cursor.axis.runs(at).into_iter().skip(usize::from(cursor.lanes.count > 1)).map(|run| run.stride)
        });
        let steps = strides.chain([at.offset, self.lanes().count.into()]).chain(others);
        steps.map(i64::trailing_zeros).min().unwrap_or(0)
    }

    /// The bytes that the address of a contiguous vector is a multiple of. A CPU's buffer may be the caller's.
    fn alignment(&self, address: &Address) -> u32 {
        let buffer = self.nest.buffers[address.buffer];
        let bits = if self.scope.is_cpu { 0 } else { self.aligned_bits(&address.at, address.lookup.map(|by| by.1)) };
        (buffer.dtype.size() << bits).min(buffer.alignment) as u32
    }

    /// Where the lanes load or store. `guard` is a further mask.
    pub fn place(&mut self, address: &Address, guard: Option<Value<'k>>) -> Place<'k> {
        let (k, lanes) = (self.k, self.lanes());
        let mask = address.mask.map(|mask| self.value(mask)).into_iter().chain(guard).reduce(|a, b| a & b);
        let lookup = address.lookup.map(|(index, stride)| k.index(self.value(index)) * stride);
        let (array, spread) = self.start(address);
        let size = self.nest.buffers[address.buffer].dtype.size() as u32;
        let array = lookup.map_or(array, |lookup| array.at(lookup)).aligned(size);
        let (together, masked_alike) = (array.pointer().ty.lanes == 1, mask.is_none_or(|mask| mask.ty.lanes == 1));
        let is_stored = self.nest.stores.iter().any(|store| store.address.buffer == address.buffer);
        let whole = Lanes::of(lanes.count);
        // A mask for each lane has to leave out the inactive ones too.
        let lane_mask = || {
            let active = (lanes != whole).then(|| k.ramp(Element::I32.lanes(lanes.count)).lt(lanes.active));
            mask.into_iter().chain(active).reduce(|a, b| a & b)
        };
        let place = |array, lanes, mask| Place { array, lanes, order: Order::Forward, mask };
        match spread {
            Spread::Even(0) if together && masked_alike => place(array, Lanes::of(1), mask),
            Spread::Even(1) if together && masked_alike && lanes == whole => {
                place(array.aligned(self.alignment(address)), lanes, mask)
            }
            Spread::Even(1) if together && masked_alike => place(array, lanes, mask),
            Spread::Even(1) if together && self.scope.is_cpu => place(array, whole, lane_mask()),
            Spread::Even(-1) if together && masked_alike && lanes == whole => {
                Place { array: array.at(1 - i64::from(lanes.count)), lanes, order: Order::Backward, mask }
            }
            Spread::Even(0) if together && !is_stored => {
                Place { array, lanes, order: Order::Together, mask: lane_mask() }
            }
            Spread::Even(2) if together && masked_alike && lanes == whole && self.scope.is_cpu && !is_stored => {
                Place { array, lanes, order: Order::Alternate, mask }
            }
            spread => place(array.at(self.lane_offsets(spread)), whole, lane_mask()),
        }
    }

    /// If several iterations that are not serial store to `address`: whether this is the last of them.
    pub fn is_last_to_store(&self, address: &Address) -> Option<Value<'k>> {
        let loops = self.nest.loops.iter().enumerate();
        let repeats = loops.map(|(number, each)| {
            let moves = address.at.strides[number] != 0 || address.operands().any(|by| self.scope.depends(by, number));
            i64::from(!moves && each.extent > 1 && each.role != LoopRole::Serial && self.is_placed(number))
        });
        let strides: Vec<i64> = repeats.collect();
        let last: i64 =
            strides.iter().zip(&self.nest.loops).map(|(stride, each)| stride * (each.extent as i64 - 1)).sum();
        (last > 0).then(|| self.affine(&Affine { offset: 0, strides }, self.k.index(0).ty.element).eq(last))
    }
}
