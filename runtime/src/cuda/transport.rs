//! What a transport between GPUs does besides exchanges.

use super::device::CudaDevice;
use crate::device::Transport;
use crate::error::Result;

pub trait GpuTransport: Transport<CudaDevice> {
    fn name(&self) -> &'static str;

    /// Whether an exchange can be part of a CUDA graph of one device.
    fn is_capturable(&self) -> bool;

    /// Waits for the device's compute stream.
    fn synchronize(&self, device: &CudaDevice) -> Result<()>;

    /// Lets the other threads stop waiting for a device that has failed.
    fn abandon(&self);

    /// Ends whatever the transport still has running on the GPUs.
    fn close(&mut self) {}
}
