//! Loads a relocatable ELF object into executable memory, with no linker.
//!
//! Code and constants are copied into one mapping and relocated while it is writable. It then becomes executable and
//! is never writable again, so an object with mutable data is refused.

use super::{features, relocate};
use crate::error::CodeError;
use memmap2::{Mmap, MmapMut};
use object::read::elf::ElfFile64;
use object::{Architecture, Endianness, Object, ObjectKind, ObjectSection, ObjectSymbol};
use object::{RelocationFlags, RelocationTarget, SectionIndex, SectionKind, SymbolKind};
use std::collections::HashMap;
use std::env::consts::ARCH;
use tg_ir::plan::CodeImage;

/// A kernel, as [`tg_ir::plan::Launch::Cpu`] describes it.
pub type KernelFn = unsafe extern "C" fn(buffers: *const *mut u8, scratch: *mut u8, task: u64);

/// The smallest page size, and so the greatest alignment that a mapping is sure to have.
const MIN_PAGE_BYTES: u64 = 4096;

/// The loaded kernels of one image.
#[derive(Debug)]
pub struct CpuCode {
    memory: Mmap,
    /// The offset of each in `memory`.
    functions: HashMap<String, usize>,
}

impl CpuCode {
    pub fn load(image: &CodeImage) -> Result<Self, CodeError> {
        let CodeImage::Cpu { architecture, features, object } = image else {
            return Err(CodeError::Architecture("a GPU".into()));
        };
        if architecture != ARCH {
            return Err(CodeError::Architecture(architecture.clone()));
        }
        let missing: Vec<String> = features.iter().filter(|name| !features::is_detected(name)).cloned().collect();
        if !missing.is_empty() {
            return Err(CodeError::Features(missing));
        }
        let file = ElfFile64::<Endianness>::parse(&**object)?;
        let is_native = matches!(
            (file.architecture(), ARCH),
            (Architecture::X86_64, "x86_64") | (Architecture::Aarch64, "aarch64")
        );
        if !is_native || !file.is_little_endian() || file.kind() != ObjectKind::Relocatable {
            return Err(CodeError::Malformed(format!("it is not a relocatable object for {ARCH}")));
        }
        let layout = SectionLayout::lay_out(&file)?;
        let mut memory = MmapMut::map_anon(layout.bytes.max(1))?;
        layout.link(&mut memory)?;
        let mut functions = HashMap::new();
        for symbol in file.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.is_definition()) {
            functions.insert(symbol.name()?.to_owned(), layout.offset(&symbol)?);
        }
        // On Arm, Linux makes the instruction cache coherent with a page when the page first becomes executable.
        Ok(Self { functions, memory: memory.make_exec()? })
    }

    /// The kernel of this name. It may be called for as long as `self` lives.
    pub fn kernel(&self, name: &str) -> Result<KernelFn, CodeError> {
        let code = self.functions.get(name).and_then(|&offset| self.memory.get(offset));
        let code = code.ok_or_else(|| CodeError::Malformed(format!("it has no kernel `{name}`")))?;
        // SAFETY: the address is that of a function in executable memory, and calling the result is itself unsafe.
        Ok(unsafe { std::mem::transmute::<*const u8, KernelFn>(code) })
    }
}

/// Where the sections of an object go in its mapping.
struct SectionLayout<'a> {
    file: &'a ElfFile64<'a, Endianness>,
    offsets: HashMap<SectionIndex, usize>,
    bytes: usize,
}

impl<'a> SectionLayout<'a> {
    fn lay_out(file: &'a ElfFile64<'a, Endianness>) -> Result<Self, CodeError> {
        let mut offsets = HashMap::new();
        let mut bytes = 0usize;
        for section in file.sections().filter(|section| section.size() > 0) {
            let refuse = |why| Err(CodeError::Malformed(format!("section {} {why}", section.name().unwrap_or("?"))));
            match section.kind() {
                // Nothing unwinds through a kernel.
                _ if section.name()? == ".eh_frame" => continue,
                SectionKind::Text | SectionKind::ReadOnlyData | SectionKind::ReadOnlyString => {}
                // Tables of addresses are writable only so that they can be relocated.
                SectionKind::Data if section.name()?.starts_with(".data.rel.ro") => {}
                SectionKind::Data | SectionKind::UninitializedData => return refuse("holds mutable data"),
                _ => continue,
            }
            if section.align() > MIN_PAGE_BYTES {
                return refuse("is aligned to more than a page");
            }
            bytes = bytes.next_multiple_of(section.align().max(1) as usize);
            offsets.insert(section.index(), bytes);
            bytes += section.data()?.len();
        }
        Ok(Self { file, offsets, bytes })
    }

    fn offset(&self, symbol: &impl ObjectSymbol<'a>) -> Result<usize, CodeError> {
        match symbol.section_index().and_then(|section| self.offsets.get(&section)) {
            Some(start) => Ok(start.wrapping_add(symbol.address() as usize)),
            None => Err(CodeError::Malformed(format!("it refers to `{}`, which it does not define", symbol.name()?))),
        }
    }

    /// Copies the sections into `memory`, and relocates them to its address.
    fn link(&self, memory: &mut [u8]) -> Result<(), CodeError> {
        let base = memory.as_ptr() as u64;
        for section in self.file.sections() {
            let Some(&start) = self.offsets.get(&section.index()) else { continue };
            let contents = &mut memory[start..][..section.data()?.len()];
            contents.copy_from_slice(section.data()?);
            for (at, relocation) in section.relocations() {
                let no_symbol = || CodeError::Malformed("a relocation has no symbol".into());
                let RelocationFlags::Elf { r_type } = relocation.flags() else { return Err(no_symbol()) };
                let RelocationTarget::Symbol(symbol) = relocation.target() else { return Err(no_symbol()) };
                let symbol_offset = self.offset(&self.file.symbol_by_index(symbol)?)?;
                let target = base.wrapping_add(symbol_offset as u64).wrapping_add_signed(relocation.addend());
                let site = contents.get_mut(at as usize..).unwrap_or_default();
                let site_address = (base + start as u64).wrapping_add(at);
                relocate::apply(self.file.architecture(), r_type, site, site_address, target)?;
            }
        }
        Ok(())
    }
}
