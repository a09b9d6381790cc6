//! Warp-level tensor-core instructions: `ldmatrix`, `stmatrix` and `mma`.
//!
//! Every fragment is made of *tiles*. A tile is one register across the warp: eight rows of 16 bytes, of which lane
//! `4 * row + word` holds that 32-bit word of that row. The 16-row matrix A has its tiles in the order top left, bottom
//! left, top right, bottom right. B is held transposed, so its tiles have a row for each of its eight columns. An `f32`
//! accumulator holds two neighbouring columns in two registers, first for the top rows and then for the bottom ones.

use super::convert::TF32_DROPPED;
use super::{Action, Decoded, Decoder, run};
use crate::machine::{AccessKind, Lanes, Register, Registers, WARP_SIZE};
use crate::ptx::{Space, Type};
use crate::{Format, Rounding};

pub const TILE_ROWS: usize = 8;
pub const ROW_BYTES: usize = 16;
/// The longest inner dimension of a product.
pub const MAX_K: usize = 16;

/// A row of A or a column of B, padded with zeros.
pub type Line = [f64; MAX_K];

/// The type of the elements of A and B.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Element {
    Half(Format),
    Tf32,
}

impl Element {
    pub fn named(name: &str) -> Option<Element> {
        match name {
            "f16" => Some(Element::Half(Format::F16)),
            "bf16" => Some(Element::Half(Format::Bf16)),
            "tf32" => Some(Element::Tf32),
            _ => None,
        }
    }

    pub fn bytes(self) -> usize {
        if self == Element::Tf32 { 4 } else { 2 }
    }

    #[inline]
    pub fn decode(self, bits: u64) -> f64 {
        match self {
            Element::Half(format) => format.decode(bits),
            Element::Tf32 => Format::F32.decode(bits & !TF32_DROPPED),
        }
    }

    /// The `ROWS` rows of a matrix whose tiles are in `fragment`, column by column of tiles.
    pub fn gather<const ROWS: usize>(self, registers: &Registers, fragment: &[Register]) -> [Line; ROWS] {
        let (per_word, stacked) = (4 / self.bytes(), ROWS / TILE_ROWS);
        let mut lines = [[0.0; MAX_K]; ROWS];
        for (tile, &register) in fragment.iter().enumerate() {
            for (lane, &word) in registers[register].iter().enumerate() {
                let line = &mut lines[tile % stacked * TILE_ROWS + lane / 4];
                for part in 0..per_word {
                    line[(tile / stacked * 4 + lane % 4) * per_word + part] = self.decode(word >> (16 * part));
                }
            }
        }
        lines
    }
}

/// The accumulators of `a` times the columns `b`, added to the registers `c` if there are any.
pub fn accumulate(
    format: Format,
    a: &[Line; 16],
    b: &[Line],
    c: Option<&[Register]>,
    registers: &Registers,
) -> Vec<Lanes> {
    let per_register = (32 / format.bits()) as usize;
    let elements = b.len() / 2;
    let mut results = vec![[0; WARP_SIZE]; elements / per_register];
    for element in 0..elements {
        let (register, shift) = (element / per_register, element % per_register * 16);
        for (lane, result) in results[register].iter_mut().enumerate() {
            let row = &a[element / 2 % 2 * TILE_ROWS + lane / 4];
            let column = &b[element / 4 * TILE_ROWS + lane % 4 * 2 + element % 2];
            let initial = c.map_or(0.0, |c| format.decode(registers[c[register]][lane] >> shift));
            *result |= format.encode(initial + dot(row, column), Rounding::NearestEven) << shift;
        }
    }
    results
}

#[inline]
fn dot(a: &Line, b: &Line) -> f64 {
    let partial: [f64; 4] =
        std::array::from_fn(|k| (a[k] * b[k] + a[k + 4] * b[k + 4]) + (a[k + 8] * b[k + 8] + a[k + 12] * b[k + 12]));
    (partial[0] + partial[2]) + (partial[1] + partial[3])
}

/// Takes the type of an accumulator.
pub fn accumulator_format(d: &mut Decoder) -> Decoded<Format> {
    Ok(if d.one_of(&["f32", "f16"])? == "f32" { Format::F32 } else { Format::F16 })
}

/// Takes the types of A and B.
pub fn operand_element(d: &mut Decoder, accumulator: Format) -> Decoded<Element> {
    match (d.modifier(Element::named), d.modifier(Element::named)) {
        (Some(a), Some(b)) if a == b && (accumulator == Format::F32 || a == Element::Half(Format::F16)) => Ok(a),
        _ => Err("is known only for two f16, bf16 or tf32 operands".into()),
    }
}

/// `mma.sync` with 16 rows and 8 columns.
pub fn multiply(d: &mut Decoder) -> Decoded<Action> {
    d.full_warp()?;
    d.require(&["row", "col"])?;
    let k = match d.one_of(&["m16n8k16", "m16n8k8", "m16n8k4"])? {
        "m16n8k16" => 16,
        "m16n8k8" => 8,
        _ => 4,
    };
    let format = accumulator_format(d)?;
    let element = operand_element(d, format)?;
    let b_tiles = k * element.bytes() / ROW_BYTES;
    if accumulator_format(d)? != format || !(1..=2).contains(&b_tiles) {
        return Err("is not known for this shape and these types".into());
    }
    d.needs_architecture(if k == 8 && element == Element::Half(Format::F16) { 75 } else { 80 })?;
    let accumulators = format.bits() as usize / 8;
    let destinations = d.destination_vector(Type::B32, accumulators)?;
    let (a, b) = (d.source_vector(Type::B32, 2 * b_tiles)?, d.source_vector(Type::B32, b_tiles)?);
    let c = d.source_vector(Type::B32, accumulators)?;
    Ok(run(move |warp, _, _| {
        let registers = &mut warp.registers;
        let (a, b) = (element.gather(registers, &a), element.gather::<TILE_ROWS>(registers, &b));
        for (&destination, result) in destinations.iter().zip(accumulate(format, &a, &b, Some(&c), registers)) {
            registers[destination] = result;
        }
        Ok(())
    }))
}

/// `ldmatrix` and `stmatrix`: lane `8 * tile + row` gives the address of that row.
pub fn transfer(d: &mut Decoder) -> Decoded<Action> {
    let loads = d.opcode == "ldmatrix";
    d.needs_architecture(if loads { 75 } else { 90 })?;
    d.full_warp()?;
    d.require(&["m8n8", "b16"])?;
    let count = match d.one_of(&["x1", "x2", "x4"])? {
        "x1" => 1,
        "x2" => 2,
        _ => 4,
    };
    let (transposed, space) = (d.flag("trans"), d.space());
    let addressing = u32::MAX >> (WARP_SIZE - count * TILE_ROWS);
    // The lane that holds an element of a tile in memory, and the element's shift in that lane's register.
    let holder = move |row: usize, column: usize| {
        let (row, column) = if transposed { (column, row) } else { (row, column) };
        (4 * row + column / 2, column % 2 * 16)
    };
    if loads {
        let (tiles, address) = (d.destination_vector(Type::B32, count)?, d.address(space, ROW_BYTES)?);
        return Ok(run(move |warp, memories, _| {
            let mut loaded = [[0; WARP_SIZE]; 4];
            warp.each_lane(addressing, |warp, lane, thread| {
                let at = address.locate_in(Space::Shared, &warp.registers, lane, ROW_BYTES)?;
                for (column, &element) in memories.shared.read(at, ROW_BYTES, thread)?.as_chunks().0.iter().enumerate()
                {
                    let (holder, shift) = holder(lane % TILE_ROWS, column);
                    loaded[lane / TILE_ROWS][holder] |= u64::from(u16::from_le_bytes(element)) << shift;
                }
                Ok(())
            })?;
            tiles.iter().zip(loaded).for_each(|(&tile, values)| warp.registers[tile] = values);
            Ok(())
        }));
    }
    let (address, tiles) = (d.address(space, ROW_BYTES)?, d.source_vector(Type::B32, count)?);
    Ok(run(move |warp, memories, _| {
        warp.each_lane(addressing, |warp, lane, thread| {
            let row: [[u8; 2]; TILE_ROWS] = std::array::from_fn(|column| {
                let (holder, shift) = holder(lane % TILE_ROWS, column);
                ((warp.registers[tiles[lane / TILE_ROWS]][holder] >> shift) as u16).to_le_bytes()
            });
            let at = address.locate_in(Space::Shared, &warp.registers, lane, ROW_BYTES)?;
            memories.shared.write(at, row.as_flattened(), thread, AccessKind::Plain)
        })
    }))
}
