//! The inputs of successive calls. A tensor with one more leading dimension than its input holds a batch for each call;
//! any other is the same in all.

use crate::error::{BatchNumber, Error, Note, Result, Role};
use crate::session::Call;
use crate::tensors::{TensorDigest, TensorReader, TensorSource, find_all, zeros};
use std::collections::BTreeMap;
use tg_ir::plan::Port;
use tg_ir::tensor::Tensor;

struct BatchedInput<'a> {
    /// With the type of one batch.
    port: Port,
    has_batches: bool,
    reader: TensorReader<'a>,
}

impl BatchedInput<'_> {
    fn read(&self, batch: u64, out: &mut [u8]) -> Result<()> {
        let elements = self.port.ty.elements();
        let first = if self.has_batches { batch * elements } else { 0 };
        self.reader.read(first, out)?;
        self.reader.release(first..first + elements);
        Ok(())
    }
}

/// Its methods take the number of batches that have been `used`, which may be more than there are: after the last batch
/// comes the first again.
pub struct Batches<'a> {
    inputs: Vec<BatchedInput<'a>>,
    count: Option<u64>,
    notes: Vec<Note>,
}

impl<'a> Batches<'a> {
    /// Checks names, shapes and types. Files are read only when a batch is asked for, except for `.npz`.
    pub fn open(source: &'a dyn TensorSource, ports: &[Port]) -> Result<Self> {
        let mut stored_ports = ports.to_vec();
        let mut first_batched: Option<(String, u64)> = None;
        for port in &mut stored_ports {
            let Some(count) = batch_count(source, port)? else { continue };
            let (first_name, first_count) = first_batched.get_or_insert_with(|| (port.name.clone(), count));
            if *first_count != count {
                let names = [first_name.clone(), port.name.clone()];
                return Err(Error::BatchCounts { names, counts: [*first_count, count] });
            }
            port.ty.shape.insert(0, count);
        }

        let mut notes = Vec::new();
        let views = find_all(source, Role::Inputs, &stored_ports, &mut notes)?;
        let mut inputs = Vec::new();
        for ((port, stored_port), view) in ports.iter().zip(&stored_ports).zip(views) {
            let reader = view.open(port)?;
            inputs.push(BatchedInput { port: port.clone(), has_batches: port != stored_port, reader });
        }
        Ok(Self { inputs, count: first_batched.map(|(_, count)| count), notes })
    }

    /// What opening the inputs had to say.
    pub fn take_notes(&mut self) -> Vec<Note> {
        std::mem::take(&mut self.notes)
    }

    /// How many batches there are, if any input has some.
    pub fn count(&self) -> Option<u64> {
        self.count
    }

    fn index(&self, used: u64) -> u64 {
        used % self.count.unwrap_or(1)
    }

    /// The next batch, as it is shown to users.
    pub fn number(&self, used: u64) -> Option<BatchNumber> {
        self.count.map(|count| BatchNumber { number: self.index(used) + 1, count })
    }

    /// A note if the batches run out within so many more `steps`.
    pub fn repetition_note(&self, used: u64, steps: u64) -> Option<Note> {
        let batches = self.count?;
        (steps > batches - self.index(used)).then_some(Note::BatchesRepeat { batches, steps })
    }

    /// A digest of all the inputs of all batches, for which they are read. It is empty if there are no batches.
    pub fn digest(&self) -> Result<String> {
        let Some(count) = self.count else { return Ok(String::new()) };
        let mut digest = TensorDigest::default();
        for BatchedInput { port, has_batches, reader } in &self.inputs {
            let batches = if *has_batches { count } else { 1 };
            digest.add(port, reader, port.ty.elements() * batches)?;
        }
        Ok(digest.finish())
    }

    /// All the inputs of the next call.
    pub fn read_all_inputs(&self, used: u64) -> Result<BTreeMap<String, Tensor>> {
        let mut tensors = BTreeMap::new();
        for input in &self.inputs {
            let mut tensor = zeros(&input.port)?;
            input.read(self.index(used), &mut tensor.bytes)?;
            tensors.insert(input.port.name.clone(), tensor);
        }
        Ok(tensors)
    }

    /// Overwrites those inputs of a call that have batches.
    pub fn load_into(&self, used: u64, call: &mut Call) -> Result<()> {
        for input in self.inputs.iter().filter(|input| input.has_batches) {
            input.read(self.index(used), call.input_mut(&input.port.name)?)?;
        }
        Ok(())
    }
}

/// The size of the extra leading dimension of the port's tensor, if it has one that is not empty.
fn batch_count(source: &dyn TensorSource, port: &Port) -> Result<Option<u64>> {
    let Some(view) = source.find(port)? else { return Ok(None) };
    Ok(match view.shape() {
        [count, batch_shape @ ..] if *count > 0 && *batch_shape == port.ty.shape => Some(*count),
        _ => None,
    })
}
