//! What a transport between GPUs does besides exchanges.

use super::device::CudaDevice;
use crate::device::Transport;
use crate::error::Result;
use tg_ir::plan::Stream;

pub trait GpuTransport: Transport<CudaDevice> {
    fn name(&self) -> &'static str;

    /// Whether an exchange can be part of a CUDA graph of one device.
    fn is_capturable(&self) -> bool;

    /// Waits for one of the device's streams.
    fn synchronize(&self, device: &CudaDevice, stream: Stream) -> Result<()>;

    /// Lets the other threads stop waiting for a device that has failed.
    fn abandon(&self);

    /// Ends whatever the transport still has running on the GPUs.
    fn close(&mut self) {}
}
