//! The inputs of successive calls. A tensor with one more leading dimension than its input holds a batch for each call;
//! any other is the same in all.

use super::{Digest, Reader, TensorSource, find_all, zeros};
use crate::error::{Error, Note, Result, Role};
use std::collections::BTreeMap;
use tg_ir::plan::Port;
use tg_ir::tensor::Tensor;

pub struct Batches<'a> {
    /// Each input, and whether it has batches.
    inputs: Vec<(Port, bool, Reader<'a>)>,
    count: Option<u64>,
}

impl<'a> Batches<'a> {
    /// Checks names, shapes and types. Files are read only when a batch is asked for, except for `.npz`.
    pub fn open(source: &'a dyn TensorSource, ports: &[Port], notes: &mut Vec<Note>) -> Result<Self> {
        let (mut stored, mut first) = (ports.to_vec(), None);
        for port in &mut stored {
            let Some(view) = source.find(port)? else { continue };
            let Some((&count @ 1.., _)) = view.format.shape.split_first().filter(|(_, rest)| *rest == port.ty.shape)
            else {
                continue;
            };
            let (other, others) = first.get_or_insert_with(|| (port.name.clone(), count));
            if *others != count {
                return Err(Error::BatchCounts { names: [other.clone(), port.name.clone()], counts: [*others, count] });
            }
            port.ty.shape.insert(0, count);
        }
        let views = find_all(source, Role::Inputs, &stored, notes)?;
        let inputs = ports.iter().zip(&stored).zip(views);
        let inputs = inputs.map(|((port, stored), view)| Ok((port.clone(), port != stored, view.open(port)?)));
        Ok(Self { inputs: inputs.collect::<Result<_>>()?, count: first.map(|(_, count)| count) })
    }

    /// How many batches there are, if any input has some.
    pub fn count(&self) -> Option<u64> {
        self.count
    }

    /// A digest of all the inputs of all batches, for which they are read. It is empty if there are no batches.
    pub fn digest(&self) -> Result<String> {
        let Some(count) = self.count else { return Ok(String::new()) };
        let mut digest = Digest::default();
        for (port, has_batches, reader) in &self.inputs {
            digest.add(port, reader, port.ty.elements() * if *has_batches { count } else { 1 })?;
        }
        Ok(digest.finish())
    }

    /// All the inputs of one call. After the last batch comes the first again.
    pub fn get(&self, number: u64) -> Result<BTreeMap<String, Tensor>> {
        let read = |(port, has_batches, reader): &(Port, bool, Reader)| {
            let mut tensor = zeros(port)?;
            self.read(port, reader, if *has_batches { number } else { 0 }, &mut tensor.bytes)?;
            Ok((port.name.clone(), tensor))
        };
        self.inputs.iter().map(read).collect()
    }

    /// Overwrites those inputs of a call that have batches.
    pub fn load(&self, number: u64, call: &mut crate::Call) -> Result<()> {
        let mut changing = self.inputs.iter().filter(|(_, has_batches, _)| *has_batches);
        changing.try_for_each(|(port, _, reader)| self.read(port, reader, number, call.input_mut(&port.name)?))
    }

    fn read(&self, port: &Port, reader: &Reader, number: u64, out: &mut [u8]) -> Result<()> {
        let first = number % self.count.unwrap_or(1) * port.ty.elements();
        reader.read(first, out)?;
        reader.release(first..first + port.ty.elements());
        Ok(())
    }
}
