//! The relocations that position-independent code in the small code model needs, after the x86-64 psABI and Arm's
//! "ELF for the Arm 64-bit Architecture".

use crate::error::CodeError;
use object::Architecture;
use object::elf::{self, RelocationType};

/// Makes the bytes at the start of `site`, whose address is `site_address`, refer to `target`.
pub fn apply(
    architecture: Architecture,
    kind: RelocationType,
    site: &mut [u8],
    site_address: u64,
    target: u64,
) -> Result<(), CodeError> {
    use Architecture::{Aarch64, X86_64};
    let distance = target.wrapping_sub(site_address) as i64;
    // A load or a store counts its offset in units of its own size, which is 2 to the power of `scale`.
    let within_page = |scale: u32| (target as u32 & 0xfff) >> scale;
    match (architecture, kind) {
        (X86_64, elf::R_X86_64_64) | (Aarch64, elf::R_AARCH64_ABS64) => *bytes(site)? = target.to_le_bytes(),
        (X86_64, elf::R_X86_64_PC64) | (Aarch64, elf::R_AARCH64_PREL64) => *bytes(site)? = distance.to_le_bytes(),
        (X86_64, elf::R_X86_64_PC32 | elf::R_X86_64_PLT32) | (Aarch64, elf::R_AARCH64_PREL32) => {
            *bytes(site)? = signed(distance, 32)?.to_le_bytes();
        }
        (Aarch64, elf::R_AARCH64_CALL26 | elf::R_AARCH64_JUMP26) => insert(site, 0, 26, signed(distance >> 2, 26)?)?,
        (Aarch64, elf::R_AARCH64_CONDBR19 | elf::R_AARCH64_LD_PREL_LO19) => {
            insert(site, 5, 19, signed(distance >> 2, 19)?)?;
        }
        (Aarch64, elf::R_AARCH64_ADR_PREL_LO21) => insert_adr(site, distance)?,
        (Aarch64, elf::R_AARCH64_ADR_PREL_PG_HI21) => {
            insert_adr(site, (target >> 12) as i64 - (site_address >> 12) as i64)?
        }
        (Aarch64, elf::R_AARCH64_ADD_ABS_LO12_NC | elf::R_AARCH64_LDST8_ABS_LO12_NC) => {
            insert(site, 10, 12, within_page(0))?;
        }
        (Aarch64, elf::R_AARCH64_LDST16_ABS_LO12_NC) => insert(site, 10, 12, within_page(1))?,
        (Aarch64, elf::R_AARCH64_LDST32_ABS_LO12_NC) => insert(site, 10, 12, within_page(2))?,
        (Aarch64, elf::R_AARCH64_LDST64_ABS_LO12_NC) => insert(site, 10, 12, within_page(3))?,
        (Aarch64, elf::R_AARCH64_LDST128_ABS_LO12_NC) => insert(site, 10, 12, within_page(4))?,
        _ => return Err(CodeError::Malformed(format!("it has a relocation of the unsupported type {kind:?}"))),
    }
    Ok(())
}

fn bytes<const N: usize>(site: &mut [u8]) -> Result<&mut [u8; N], CodeError> {
    site.first_chunk_mut().ok_or_else(|| CodeError::Malformed("a relocation lies outside its section".into()))
}

/// The two's complement of a value that must fit in so many bits.
fn signed(value: i64, bits: u32) -> Result<u32, CodeError> {
    // It fits if all the bits from its sign bit up are equal.
    match value >> (bits - 1) {
        0 | -1 => Ok(value as u32),
        _ => Err(CodeError::Malformed("a relocation cannot reach its target".into())),
    }
}

/// Replaces `bits` bits of an instruction, from bit `lowest` up, with the low bits of `value`.
fn insert(site: &mut [u8], lowest: u32, bits: u32, value: u32) -> Result<(), CodeError> {
    let instruction = bytes(site)?;
    let mask = ((1 << bits) - 1) << lowest;
    *instruction = (u32::from_le_bytes(*instruction) & !mask | (value << lowest) & mask).to_le_bytes();
    Ok(())
}

/// `adr` and `adrp` keep the two lowest bits of their immediate apart from the other nineteen.
fn insert_adr(site: &mut [u8], value: i64) -> Result<(), CodeError> {
    let value = signed(value, 21)?;
    insert(site, 29, 2, value)?;
    insert(site, 5, 19, value >> 2)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn patched(architecture: Architecture, kind: RelocationType, word: u32, target: u64) -> Result<u32, CodeError> {
        let mut site = word.to_le_bytes();
        apply(architecture, kind, &mut site, 0x10_0ff0, target).map(|()| u32::from_le_bytes(site))
    }

    /// The expected words are what `llvm-mc` assembles for the instruction in each comment.
    #[test]
    fn aarch64_instructions_come_out_as_an_assembler_encodes_them() {
        for (kind, word, target, expected) in [
            (elf::R_AARCH64_CALL26, 0x9400_0000, 0x10_0ee0, 0x97ff_ffbc), // bl #-272
            (elf::R_AARCH64_ADR_PREL_PG_HI21, 0x9000_0008, 0x10_7230, 0xf000_0028), // adrp x8, #0x7000
            (elf::R_AARCH64_ADR_PREL_PG_HI21, 0x9000_0008, 0x0f_f230, 0xf0ff_ffe8), // adrp x8, #-0x1000
            (elf::R_AARCH64_ADD_ABS_LO12_NC, 0x9100_0108, 0x10_7230, 0x9108_c108), // add x8, x8, #0x230
            (elf::R_AARCH64_LDST32_ABS_LO12_NC, 0xbd40_0100, 0x10_7230, 0xbd42_3100), // ldr s0, [x8, #0x230]
            (elf::R_AARCH64_LDST128_ABS_LO12_NC, 0x3dc0_0100, 0x10_7230, 0x3dc0_8d00), // ldr q0, [x8, #0x230]
            (elf::R_AARCH64_LD_PREL_LO19, 0x5800_0001, 0x10_1030, 0x5800_0201), // ldr x1, #64
        ] {
            assert_eq!(patched(Architecture::Aarch64, kind, word, target).unwrap(), expected, "{kind:?}");
        }
    }

    #[test]
    fn a_relative_address_must_reach_its_target() {
        assert_eq!(patched(Architecture::X86_64, elf::R_X86_64_PC32, 0, 0x10_0fe0).unwrap() as i32, -16);
        assert!(patched(Architecture::X86_64, elf::R_X86_64_PC32, 0, 1 << 40).is_err());
        assert!(patched(Architecture::X86_64, elf::R_X86_64_GOTPCREL, 0, 0).is_err());
    }
}
