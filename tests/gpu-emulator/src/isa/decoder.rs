//! A cursor over the modifiers and operands of one instruction.

use super::{Action, Instruction, Members, lanewise};
use crate::machine::{Address, InitialValue, Predicate, Register};
use crate::ptx::{Class, Literal, Operand, Space, Statement, Type};
use crate::symbols::Symbols;
use crate::{Rounding, Target};

/// The error says what is wrong with the instruction; the caller adds which one it is.
pub type Decoded<T> = Result<T, String>;

pub struct Decoder<'a, 's> {
    pub opcode: &'a str,
    statement: &'a Statement<'a>,
    /// The modifiers and operands that nothing has taken yet.
    modifiers: Vec<&'a str>,
    operands: &'a [Operand<'a>],
    symbols: &'s mut Symbols<'a>,
    target: Target,
    members: Option<Members>,
    sources: Vec<Register>,
    destinations: Vec<Register>,
    pub accesses: Vec<(Address, usize)>,
}

impl<'a, 's> Decoder<'a, 's> {
    pub fn new(statement: &'a Statement<'a>, symbols: &'s mut Symbols<'a>, target: Target) -> Self {
        let mut words = statement.mnemonic.split('.');
        Decoder {
            opcode: words.next().unwrap_or_default(),
            statement,
            modifiers: words.collect(),
            operands: &statement.operands,
            symbols,
            target,
            members: None,
            sources: Vec::new(),
            destinations: Vec::new(),
            accesses: Vec::new(),
        }
    }

    /// Decodes the instruction with `family`, which must take all its modifiers and operands.
    pub fn instruction(mut self, family: fn(&mut Decoder) -> Decoded<Action>) -> Decoded<Instruction> {
        let action = family(&mut self)?;
        if let Some(modifier) = self.modifiers.first() {
            return Err(format!("unknown modifier .{modifier}"));
        }
        if self.has_operand() {
            return Err("too many operands".into());
        }
        let guard = self.statement.guard.as_ref().map(|guard| self.predicate_from(guard)).transpose()?;
        let Decoder { statement, members, sources, destinations, accesses, .. } = self;
        let (line, mnemonic) = (statement.line, statement.mnemonic.into());
        Ok(Instruction { guard, members, action, line, mnemonic, sources, destinations, accesses })
    }

    /// Takes the first modifier that `read` makes something of.
    pub fn modifier<T>(&mut self, read: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let (index, value) = self.modifiers.iter().enumerate().find_map(|(index, word)| Some((index, read(word)?)))?;
        self.modifiers.remove(index);
        Some(value)
    }

    pub fn any_of(&mut self, names: &[&str]) -> Option<&'a str> {
        self.modifier(|word| names.contains(&word).then_some(word))
    }

    pub fn one_of(&mut self, names: &[&str]) -> Decoded<&'a str> {
        self.any_of(names).ok_or_else(|| format!("known only with .{}", names.join(" or .")))
    }

    pub fn flag(&mut self, name: &str) -> bool {
        self.any_of(&[name]).is_some()
    }

    pub fn require(&mut self, names: &[&str]) -> Decoded<()> {
        names.iter().try_for_each(|name| self.one_of(&[name]).map(drop))
    }

    pub fn has_float_type(&self) -> bool {
        self.modifiers.iter().any(|word| Type::named(word).and_then(Type::format).is_some())
    }

    /// Takes the first type.
    pub fn ty(&mut self) -> Decoded<Type> {
        self.modifier(Type::named).ok_or_else(|| "a type is missing or unknown".into())
    }

    /// Takes the first type, which must be one of `names`.
    pub fn type_among(&mut self, names: &[&str]) -> Decoded<Type> {
        Type::named(self.one_of(names)?).ok_or_else(|| "unknown type".into())
    }

    /// Takes `.rn`, `.rz`, `.rm` or `.rp`, followed by `suffix`.
    pub fn rounding(&mut self, suffix: &str) -> Option<Rounding> {
        self.modifier(|word| match word.strip_suffix(suffix)? {
            "rn" => Some(Rounding::NearestEven),
            "rz" => Some(Rounding::TowardZero),
            "rm" => Some(Rounding::Down),
            "rp" => Some(Rounding::Up),
            _ => None,
        })
    }

    /// Takes the first state space.
    pub fn space(&mut self) -> Space {
        let space = self.modifier(|word| match word {
            "global" => Some(Space::Global),
            "const" => Some(Space::Constant),
            // A launch without clusters has one block in each, so the cluster's shared memory is the block's.
            "shared" | "shared::cta" | "shared::cluster" => Some(Space::Shared),
            "local" => Some(Space::Local),
            "param" | "param::entry" => Some(Space::Param),
            _ => None,
        });
        space.unwrap_or(Space::Generic)
    }

    /// Takes the memory order and scope. Memory is sequentially consistent here, which satisfies all of them.
    pub fn ordering(&mut self) {
        self.any_of(&["weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "sc"]);
        self.any_of(&["cta", "cluster", "gpu", "sys"]);
    }

    pub fn needs_architecture(&self, least: u32) -> Decoded<()> {
        if self.target.architecture.0 >= least { Ok(()) } else { Err(format!("needs sm_{least}, not {}", self.target)) }
    }

    pub fn needs_target(&self, name: &str) -> Decoded<()> {
        if Target::named(name) == Some(self.target) {
            Ok(())
        } else {
            Err(format!("needs {name}, not {}", self.target))
        }
    }

    pub fn needs_lanes(&mut self, members: Members) {
        self.members = Some(members);
    }

    /// Takes `.sync.aligned`, which all 32 lanes must execute together.
    pub fn full_warp(&mut self) -> Decoded<()> {
        self.needs_lanes(Members::FullWarp);
        self.require(&["sync", "aligned"])
    }

    /// Takes the operand that names the lanes of a `.sync` instruction.
    pub fn member_mask(&mut self) -> Decoded<Register> {
        let members = self.source(Type::B32)?;
        self.needs_lanes(Members::Named(members));
        Ok(members)
    }

    pub fn has_operand(&self) -> bool {
        !self.operands.is_empty()
    }

    /// The length of the operand `ahead` places on, if it is a vector.
    pub fn vector_length(&self, ahead: usize) -> Option<usize> {
        if let Operand::Vector(elements) = self.operands.get(ahead)? { Some(elements.len()) } else { None }
    }

    pub fn at_predicate(&mut self) -> bool {
        let Some(&Operand::Name(name, _)) = self.operands.first() else { return false };
        self.symbols.register(self.statement.scope, name).is_some_and(|(_, ty)| ty == Type::PREDICATE)
    }

    fn operand(&mut self) -> Decoded<&'a Operand<'a>> {
        self.operands.split_off_first().ok_or_else(|| "too few operands".into())
    }

    /// The next operand as a vector of `length`. One element needs no braces.
    fn elements(&mut self, length: usize) -> Decoded<&'a [Operand<'a>]> {
        let elements = match self.operand()? {
            Operand::Vector(elements) => elements,
            single => std::slice::from_ref(single),
        };
        if elements.len() == length { Ok(elements) } else { Err(format!("expected a vector of {length}")) }
    }

    /// A declared register that can hold `ty`, or `None` if no register has this name.
    fn register(&mut self, name: &'a str, ty: Type) -> Decoded<Option<Register>> {
        let Some((register, declared)) = self.symbols.register(self.statement.scope, name) else { return Ok(None) };
        let same_kind = (declared.class == Class::Predicate) == (ty.class == Class::Predicate);
        // Only these instructions let a narrow value sit in a wider register.
        let widens = matches!(self.opcode, "ld" | "ldu" | "st" | "cvt") && declared.total_bits() > ty.total_bits();
        if same_kind && (widens || declared.total_bits() == ty.total_bits()) {
            return Ok(Some(register));
        }
        Err(format!("`{name}` has {} bits, but the operand has {}", declared.total_bits(), ty.total_bits()))
    }

    pub fn constant(&mut self, value: u64) -> Register {
        self.symbols.initialised(InitialValue::Constant(value))
    }

    pub fn hidden(&mut self, purpose: &'static str) -> Register {
        self.symbols.hidden(purpose)
    }

    fn source_from(&mut self, operand: &'a Operand<'a>, ty: Type) -> Decoded<Register> {
        let register = match *operand {
            Operand::Literal(literal) => self.constant(literal.bits(ty)),
            Operand::Name(name, offset) => {
                let declared = self.register(name, ty)?.filter(|_| offset == 0);
                declared
                    .or_else(|| self.symbols.read_only(name, offset))
                    .ok_or_else(|| format!("unknown name `{name}`"))?
            }
            _ => return Err("expected a register or a constant".into()),
        };
        self.sources.push(register);
        Ok(register)
    }

    pub fn source(&mut self, ty: Type) -> Decoded<Register> {
        let operand = self.operand()?;
        self.source_from(operand, ty)
    }

    pub fn optional_source(&mut self, ty: Type) -> Decoded<Option<Register>> {
        self.has_operand().then(|| self.source(ty)).transpose()
    }

    pub fn source_vector(&mut self, ty: Type, length: usize) -> Decoded<Vec<Register>> {
        self.elements(length)?.iter().map(|element| self.source_from(element, ty)).collect()
    }

    fn predicate_from(&mut self, operand: &'a Operand<'a>) -> Decoded<Predicate> {
        let Operand::Not(name) = *operand else {
            return Ok(Predicate { register: self.source_from(operand, Type::PREDICATE)?, negated: false });
        };
        let register = self.register(name, Type::PREDICATE)?.ok_or_else(|| format!("unknown predicate `{name}`"))?;
        Ok(Predicate { register, negated: true })
    }

    pub fn predicate(&mut self) -> Decoded<Predicate> {
        let operand = self.operand()?;
        self.predicate_from(operand)
    }

    pub fn immediate(&mut self) -> Decoded<u64> {
        match *self.operand()? {
            Operand::Literal(Literal::Integer(value)) => Ok(value),
            _ => Err("expected an integer constant".into()),
        }
    }

    fn destination_named(&mut self, name: &'a str, ty: Type) -> Decoded<Register> {
        if name == "_" {
            return Ok(self.hidden("discarded"));
        }
        let register = self.register(name, ty)?.ok_or_else(|| format!("unknown register `{name}`"))?;
        self.destinations.push(register);
        Ok(register)
    }

    fn destination_from(&mut self, operand: &'a Operand<'a>, ty: Type) -> Decoded<Register> {
        match *operand {
            Operand::Name(name, 0) => self.destination_named(name, ty),
            _ => Err("the destination must be a register".into()),
        }
    }

    pub fn destination(&mut self, ty: Type) -> Decoded<Register> {
        let operand = self.operand()?;
        self.destination_from(operand, ty)
    }

    pub fn destination_vector(&mut self, ty: Type, length: usize) -> Decoded<Vec<Register>> {
        self.elements(length)?.iter().map(|element| self.destination_from(element, ty)).collect()
    }

    /// The destinations of a `wgmma`, which earlier ones may still be writing.
    pub fn accumulators(&mut self, length: usize) -> Decoded<Vec<Register>> {
        let registers = self.destination_vector(Type::B32, length);
        self.destinations.clear();
        registers
    }

    /// `d` or `d|p`.
    pub fn destination_and_predicate(&mut self, ty: Type) -> Decoded<(Register, Option<Register>)> {
        match self.operand()? {
            &Operand::Both(value, predicate) => {
                Ok((self.destination_named(value, ty)?, Some(self.destination_named(predicate, Type::PREDICATE)?)))
            }
            single => Ok((self.destination_from(single, ty)?, None)),
        }
    }

    /// Takes a destination and `N` sources, and makes the one a function of the others.
    pub fn compute<const N: usize>(
        &mut self,
        result: Type,
        operands: [Type; N],
        function: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
    ) -> Decoded<Action> {
        let (destination, sources) = self.signature(result, operands)?;
        Ok(lanewise(destination, sources, function))
    }

    pub fn signature<const N: usize>(
        &mut self,
        result: Type,
        operands: [Type; N],
    ) -> Decoded<(Register, [Register; N])> {
        let destination = self.destination(result)?;
        let mut sources = [destination; N];
        for (source, ty) in sources.iter_mut().zip(operands) {
            *source = self.source(ty)?;
        }
        Ok((destination, sources))
    }

    fn address_from(&mut self, operand: &'a Operand<'a>, space: Space) -> Decoded<Address> {
        if let Operand::Name(name, offset) = *operand
            && let Some((base, ty)) = self.symbols.register(self.statement.scope, name)
        {
            return Ok(Address { space, base, offset, width_mask: ty.truncate(u64::MAX) });
        }
        Ok(Address { space, base: self.source_from(operand, Type::B64)?, offset: 0, width_mask: u64::MAX })
    }

    /// Declares that the instruction touches shared memory in multiples of `unit` bytes.
    pub fn touches_shared(&mut self, unit: usize) {
        self.symbols.frame.shared_granule = self.symbols.frame.shared_granule.min(unit);
    }

    /// An address at which the instruction touches multiples of `unit` bytes.
    pub fn address(&mut self, space: Space, unit: usize) -> Decoded<Address> {
        if matches!(space, Space::Shared | Space::Generic) {
            self.touches_shared(unit);
        }
        match self.operand()? {
            Operand::Address(parts) if parts.len() == 1 => {
                self.address_from(&parts[0], space).inspect(|&at| self.accesses.push((at, unit)))
            }
            _ => Err("expected an address".into()),
        }
    }

    /// `[map, {x, y}]`
    pub fn tensor_address(&mut self, rank: usize) -> Decoded<(Address, Vec<Register>)> {
        if let Operand::Address(parts) = self.operand()?
            && let [map, Operand::Vector(coordinates)] = &parts[..]
            && coordinates.len() == rank
        {
            let map = self.address_from(map, Space::Generic)?;
            return Ok((map, coordinates.iter().map(|at| self.source_from(at, Type::B32)).collect::<Decoded<_>>()?));
        }
        Err(format!("expected a tensor map and {rank} coordinates"))
    }

    /// Takes the cache hints, and the policy that is then the last operand. None changes a result.
    pub fn cache_hints(&mut self) {
        self.any_of(&[
            "L1::evict_normal",
            "L1::evict_unchanged",
            "L1::evict_first",
            "L1::evict_last",
            "L1::no_allocate",
        ]);
        self.any_of(&["L2::64B", "L2::128B", "L2::256B"]);
        if self.flag("L2::cache_hint") {
            self.operands.split_off_last();
        }
    }

    pub fn label(&mut self) -> Decoded<usize> {
        let name = self.plain_name()?;
        self.symbols.label(self.statement.scope, name).ok_or_else(|| format!("unknown label `{name}`"))
    }

    pub fn branch_table(&mut self) -> Decoded<Vec<usize>> {
        let name = self.plain_name()?;
        self.symbols.branch_table(self.statement.scope, name).ok_or_else(|| format!("unknown label in or for `{name}`"))
    }

    fn plain_name(&mut self) -> Decoded<&'a str> {
        if let Operand::Name(name, 0) = *self.operand()? { Ok(name) } else { Err("expected a label".into()) }
    }
}
