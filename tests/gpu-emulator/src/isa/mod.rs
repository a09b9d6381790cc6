//! The instruction set, following NVIDIA's "Parallel Thread Execution ISA".
//!
//! Each family has one function that reads an instruction's modifiers and operands from a [`Decoder`] and returns a
//! closure that executes it for a warp. A modifier or operand that the function does not take is an error, so nothing
//! is ever silently ignored.

mod async_copy;
mod atomic;
mod bitwise;
mod bulk_copy;
mod compare;
mod control;
mod convert;
mod decoder;
mod float;
mod integer;
mod matrix;
mod mbarrier;
mod transfer;
mod warp_wide;
mod wgmma;

use decoder::{Decoded, Decoder};
pub use transfer::from_bytes;

use crate::machine::{Address, Arrival, Mask, Memories, Predicate, Register, WARP_SIZE, Warp};
use crate::ptx::{Statement, Type};
use crate::symbols::Symbols;
use crate::{Check, Error, Fault, Target};

type Step<T> = Box<dyn Fn(&mut Warp, &mut Memories, Mask) -> Result<T, Fault> + Send + Sync>;
type Arrive = Box<dyn Fn(&Warp, Mask) -> Result<Arrival, Fault> + Send + Sync>;

/// What an instruction does in the lanes whose guard holds.
pub enum Action {
    Run(Step<()>),
    /// Tests a condition. If it fails in any lane, the warp yields to the others.
    Poll(Step<bool>),
    Barrier(Arrive),
    Branch {
        target: usize,
        uniform: bool,
    },
    Switch {
        index: Register,
        targets: Vec<usize>,
    },
    Exit,
}

/// The lanes that must execute an instruction together.
#[derive(Debug, Clone, Copy)]
pub enum Members {
    FullWarp,
    /// All that the warp was launched with.
    Launched,
    /// Those of a member mask that have not exited.
    Named(Register),
}

pub struct Instruction {
    pub guard: Option<Predicate>,
    pub members: Option<Members>,
    pub action: Action,
    pub line: u32,
    pub mnemonic: Box<str>,
    /// Where each lane accesses memory, and how many bytes.
    pub accesses: Vec<(Address, usize)>,
    /// The registers that the instruction reads and writes, apart from the accumulators of `wgmma`.
    sources: Vec<Register>,
    destinations: Vec<Register>,
}

impl Instruction {
    pub fn locate(&self, fault: Fault) -> Fault {
        fault.within(format_args!("in `{}` at line {}", self.mnemonic, self.line))
    }

    /// Checks that the instruction leaves alone the registers that a `wgmma` is still writing.
    pub fn check_accumulators(&self, warp: &mut Warp) -> Result<(), Fault> {
        let accumulators = &mut warp.in_flight.accumulators;
        // Compilers rename accumulators with moves that the assembler removes, so a move only passes the hazard on.
        if let ([source], [destination]) = (&self.sources[..], &self.destinations[..])
            && self.mnemonic.starts_with("mov.")
            && let Some(&group) = accumulators.get(source)
        {
            accumulators.insert(*destination, group);
        } else if self.sources.iter().chain(&self.destinations).any(|register| accumulators.contains_key(register)) {
            return Err(Check::AsyncNotWaited.fault("an accumulator is used before the wait for its wgmma"));
        }
        Ok(())
    }
}

pub fn decode<'a>(
    statement: &'a Statement<'a>,
    symbols: &mut Symbols<'a>,
    target: Target,
) -> Result<Instruction, Error> {
    let decoded = Decoder::new(statement, symbols, target).instruction(action);
    decoded
        .map_err(|problem| Error::Ptx { line: statement.line, message: format!("`{}`: {problem}", statement.mnemonic) })
}

fn action(d: &mut Decoder) -> Decoded<Action> {
    match d.opcode {
        "add" | "sub" | "mul" | "mad" | "div" | "min" | "max" | "abs" | "neg" if d.has_float_type() => {
            float::arithmetic(d)
        }
        "fma" | "rcp" | "sqrt" | "rsqrt" | "ex2" | "lg2" | "sin" | "cos" | "tanh" | "copysign" => float::arithmetic(d),
        "add" | "sub" | "addc" | "subc" => integer::sum(d),
        "mul" | "mad" => integer::product(d),
        "div" | "rem" | "min" | "max" | "abs" | "neg" | "sad" => integer::other(d),
        "and" | "or" | "xor" | "not" | "cnot" | "lop3" => bitwise::logic(d),
        "shl" | "shr" | "shf" => bitwise::shift(d),
        "popc" | "clz" | "brev" | "bfind" => bitwise::scan(d),
        "bfe" | "bfi" | "szext" | "bmsk" => bitwise::field(d),
        "prmt" => bitwise::permute(d),
        "setp" | "set" => compare::comparison(d),
        "selp" => compare::select(d),
        "testp" => compare::classify(d),
        "cvt" => convert::conversion(d),
        "mov" => transfer::register_move(d),
        "cvta" => transfer::address_conversion(d),
        "ld" | "ldu" => transfer::load(d),
        "st" => transfer::store(d),
        "atom" | "red" => atomic::read_modify_write(d),
        "shfl" => warp_wide::shuffle(d),
        "vote" => warp_wide::vote(d),
        "redux" => warp_wide::reduce(d),
        "elect" => warp_wide::elect(d),
        "activemask" => warp_wide::active_mask(d),
        "ldmatrix" | "stmatrix" => matrix::transfer(d),
        "mma" => matrix::multiply(d),
        "wgmma" => wgmma::instruction(d),
        "cp" => match d.flag("bulk") {
            true => bulk_copy::instruction(d),
            false => async_copy::instruction(d),
        },
        "mbarrier" => mbarrier::instruction(d),
        "bra" | "brx" | "ret" | "exit" | "trap" => control::jump(d),
        "bar" | "barrier" => control::barrier(d),
        "fence" | "membar" => control::fence(d),
        _ => Err("unknown instruction".into()),
    }
}

fn run(step: impl Fn(&mut Warp, &mut Memories, Mask) -> Result<(), Fault> + Send + Sync + 'static) -> Action {
    Action::Run(Box::new(step))
}

/// Sets `destination` to a function of `sources` in each lane.
///
/// The function also sees the inactive lanes, so that the loop vectorises. It must accept any bits.
fn lanewise<const N: usize>(
    destination: Register,
    sources: [Register; N],
    function: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
) -> Action {
    run(move |warp, _, mask| {
        let inputs = sources.map(|source| &warp.registers[source]);
        let mut results = [0; WARP_SIZE];
        for (lane, result) in results.iter_mut().enumerate() {
            *result = function(std::array::from_fn(|operand| inputs[operand][lane]));
        }
        warp.registers.write(destination, mask, &results);
        Ok(())
    })
}

/// Applies `function` to the single element of each operand, or to both if `ty` is a pair.
#[inline]
fn elementwise<const N: usize>(ty: Type, operands: [u64; N], function: impl Fn([u64; N]) -> u64) -> u64 {
    let low = function(operands);
    if ty.paired { low & 0xffff | function(operands.map(|bits| bits >> 16)) << 16 } else { low }
}
