//! The outputs of successive batches, joined along a new first dimension.

use crate::cpu::free_memory;
use crate::error::{Error, Result};
use crate::tensors::zeros;
use crate::{Bytes, Port, Tensor};

pub struct Stack {
    pub outputs: Vec<(String, Tensor)>,
    filled: usize,
}

impl Stack {
    /// Makes room for so many `steps`, so that no run is wasted for lack of it.
    pub fn new(ports: &[Port], steps: u64) -> Result<Self> {
        let each: Bytes = ports.iter().map(|port| port.ty.bytes()).sum();
        let needed = Bytes(each.0.saturating_mul(steps));
        let free = free_memory();
        if needed > free.unwrap_or(Bytes(isize::MAX as u64)) {
            return Err(Error::Memory { what: format!("keeping the outputs of {steps} steps"), needed, free });
        }
        let stacked = |port: &Port| {
            let mut port = port.clone();
            port.ty.shape.insert(0, steps);
            Ok((port.name.clone(), zeros(&port)?))
        };
        Ok(Self { outputs: ports.iter().map(stacked).collect::<Result<_>>()?, filled: 0 })
    }

    pub fn push(&mut self, outputs: &[(String, Tensor)]) {
        for ((_, all), (_, Tensor { bytes, .. })) in self.outputs.iter_mut().zip(outputs) {
            all.bytes[self.filled * bytes.len()..][..bytes.len()].copy_from_slice(bytes);
        }
        self.filled += 1;
    }
}
