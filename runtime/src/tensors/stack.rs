//! The outputs of successive batches, joined along a new first dimension.

use super::zeros;
use crate::error::{Error, Result};
use crate::host_memory::free_memory;
use tg_ir::plan::Port;
use tg_ir::tensor::Tensor;
use tg_ir::units::Bytes;

pub struct OutputStack {
    outputs: Vec<(String, Tensor)>,
    steps_filled: usize,
}

impl OutputStack {
    /// Makes room for so many `steps`, so that no run is wasted for lack of it.
    pub fn new(ports: &[Port], steps: u64) -> Result<Self> {
        let per_step: Bytes = ports.iter().map(|port| port.ty.bytes()).sum();
        let needed = Bytes(per_step.0.saturating_mul(steps));
        let free = free_memory();
        if needed > free.unwrap_or(Bytes(isize::MAX as u64)) {
            return Err(Error::Memory { what: format!("keeping the outputs of {steps} steps"), needed, free });
        }
        let mut outputs = Vec::new();
        for port in ports {
            let mut stacked = port.clone();
            stacked.ty.shape.insert(0, steps);
            outputs.push((port.name.clone(), zeros(&stacked)?));
        }
        Ok(Self { outputs, steps_filled: 0 })
    }

    pub fn push(&mut self, outputs: &[(String, Tensor)]) {
        for ((_, stacked), (_, output)) in self.outputs.iter_mut().zip(outputs) {
            let length = output.bytes.len();
            stacked.bytes[self.steps_filled * length..][..length].copy_from_slice(&output.bytes);
        }
        self.steps_filled += 1;
    }

    pub fn outputs(&self) -> &[(String, Tensor)] {
        &self.outputs
    }
}
