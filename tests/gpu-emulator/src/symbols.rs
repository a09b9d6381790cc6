//! Resolves the names in a kernel: registers get slots, and variables get addresses.
//!
//! Constants and special registers get slots too, so an instruction has only one kind of source operand.

use rustc_hash::FxHashMap;

use crate::machine::{Frame, InitialValue, Register};
use crate::ptx::{Entry, Operand, Scope, Type, Unit, Variable};

/// The value of the special register or predefined constant `name`.
fn special_register(name: &str) -> Option<InitialValue> {
    if let Some((vector, axis)) = name.split_once('.') {
        let axis = ["x", "y", "z"].iter().position(|&known| known == axis)?;
        return match vector {
            "%tid" => Some(InitialValue::ThreadIndex(axis)),
            "%ntid" => Some(InitialValue::BlockExtent(axis)),
            "%ctaid" => Some(InitialValue::BlockIndex(axis)),
            "%nctaid" => Some(InitialValue::GridExtent(axis)),
            _ => None,
        };
    }
    Some(match name {
        "%laneid" => InitialValue::Lane,
        "%warpid" => InitialValue::Warp,
        "%lanemask_lt" => InitialValue::LaneMask { below: true, equal: false, above: false },
        "%lanemask_le" => InitialValue::LaneMask { below: true, equal: true, above: false },
        "%lanemask_eq" => InitialValue::LaneMask { below: false, equal: true, above: false },
        "%lanemask_ge" => InitialValue::LaneMask { below: false, equal: true, above: true },
        "%lanemask_gt" => InitialValue::LaneMask { below: false, equal: false, above: true },
        "%dynamic_smem_size" => InitialValue::DynamicSharedBytes,
        "WARP_SZ" => InitialValue::Constant(32),
        _ => return None,
    })
}

pub struct Symbols<'a> {
    scopes: &'a [Scope<'a>],
    slots: FxHashMap<(usize, &'a str), Register>,
    addresses: FxHashMap<&'a str, u64>,
    pub frame: Frame,
}

fn mentions(operand: &Operand, wanted: &str) -> bool {
    match operand {
        Operand::Name(name, _) => *name == wanted,
        Operand::Address(parts) => parts.iter().any(|part| mentions(part, wanted)),
        _ => false,
    }
}

fn is_used(variable: &Variable, entry: &Entry) -> bool {
    let mut operands = entry.statements.iter().flat_map(|statement| &statement.operands);
    operands.any(|operand| mentions(operand, variable.name))
}

/// The type with which `scope` declares the register `name`, either alone or in a family such as `%r<8>`.
fn declared_type(scope: &Scope, name: &str) -> Option<Type> {
    if let Some(&ty) = scope.registers.get(name) {
        return Some(ty);
    }
    let family = name.trim_end_matches(|digit: char| digit.is_ascii_digit());
    let &(ty, count) = scope.register_families.get(family)?;
    let number: u64 = name[family.len()..].parse().ok()?;
    (number < count).then_some(ty)
}

impl<'a> Symbols<'a> {
    pub fn new(unit: &'a Unit<'a>, entry: &'a Entry<'a>) -> Self {
        let mut variables: Vec<_> = unit.variables.iter().filter(|variable| is_used(variable, entry)).collect();
        variables.extend(&entry.variables);
        variables.extend(&entry.params);
        // Dynamic shared memory starts after all static variables, so arrays without a size come last.
        variables.sort_by_key(|variable| variable.bytes.is_none());
        let mut frame = Frame::new();
        let addresses = variables.iter().map(|variable| (variable.name, frame.allocate(variable))).collect();
        Symbols { scopes: &entry.scopes, slots: FxHashMap::default(), addresses, frame }
    }

    /// The scope `innermost` and those around it.
    fn visible(&self, innermost: usize) -> impl Iterator<Item = (usize, &'a Scope<'a>)> + use<'a> {
        let scopes = self.scopes;
        std::iter::successors(Some(innermost), |&index| scopes[index].parent).map(|index| (index, &scopes[index]))
    }

    /// A declared register, with its type.
    pub fn register(&mut self, scope: usize, name: &'a str) -> Option<(Register, Type)> {
        for (index, visible) in self.visible(scope) {
            if let Some(ty) = declared_type(visible, name) {
                return Some((self.slot(index, name), ty));
            }
        }
        None
    }

    /// A register that no declaration can name, such as the carry flag.
    pub fn hidden(&mut self, purpose: &'static str) -> Register {
        self.slot(usize::MAX, purpose)
    }

    fn slot(&mut self, scope: usize, name: &'a str) -> Register {
        *self.slots.entry((scope, name)).or_insert_with(|| Register::next(&mut self.frame.registers))
    }

    /// The slot that holds `value` in every thread.
    pub fn initialised(&mut self, value: InitialValue) -> Register {
        *self.frame.initial_values.entry(value).or_insert_with(|| Register::next(&mut self.frame.registers))
    }

    /// A special register, or the address of a variable plus `offset`.
    pub fn read_only(&mut self, name: &str, offset: u64) -> Option<Register> {
        let value = match self.addresses.get(name) {
            Some(address) => InitialValue::Constant(address.wrapping_add(offset)),
            None => special_register(name)?,
        };
        Some(self.initialised(value))
    }

    pub fn label(&self, scope: usize, name: &str) -> Option<usize> {
        self.visible(scope).find_map(|(_, scope)| scope.labels.get(name).copied())
    }

    pub fn branch_table(&self, scope: usize, name: &str) -> Option<Vec<usize>> {
        let labels = self.visible(scope).find_map(|(_, scope)| scope.branch_tables.get(name))?;
        labels.iter().map(|label| self.label(scope, label)).collect()
    }
}
