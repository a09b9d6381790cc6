//! A digest of tensors, which tells them from others by accident or mix-up. It is XXH3, since it must keep up with a disk.

use super::view::TensorReader;
use crate::error::Result;
use tg_ir::plan::Port;
use xxhash_rust::xxh3::Xxh3;

/// This many elements are in memory at a time.
const CHUNK_ELEMENTS: u64 = 1 << 16;

#[derive(Default)]
pub struct TensorDigest(Xxh3);

impl TensorDigest {
    /// Adds a port's name and type, and the first so many `elements` of its reader.
    pub fn add(&mut self, port: &Port, reader: &TensorReader<'_>, elements: u64) -> Result<()> {
        self.0.update(format!("{}\0{}\0{elements}\0", port.name, port.ty).as_bytes());
        let mut bytes = Vec::new();
        for first in (0..elements).step_by(CHUNK_ELEMENTS as usize) {
            let count = CHUNK_ELEMENTS.min(elements - first);
            bytes.resize((count * port.ty.dtype.size()) as usize, 0);
            reader.read(first, &mut bytes)?;
            reader.release(first..first + count);
            self.0.update(&bytes);
        }
        Ok(())
    }

    pub fn finish(&self) -> String {
        format!("{:032x}", self.0.digest128())
    }
}
