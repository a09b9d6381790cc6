//! Replaces the commands of an entry by CUDA graphs, so that a repeated call costs the host little.
//!
//! No graph spans two GPUs. Where the transport can be captured, and no command depends on data, a device's whole call is
//! one graph. Otherwise each stretch of kernels and copies on one stream is a graph, and the events, exchanges and loops
//! between them are queued anew.

use super::device::CudaDevice;
use super::driver::GraphExec;
use super::transport::GpuTransport;
use crate::command_loop::run_commands;
use crate::commands::{CommandKind, DeviceCommand};
use crate::device::CallLog;
use crate::error::Result;
use std::ops::Range;
use std::sync::Arc;
use tg_ir::plan::Stream;
use tg_ir::units::Bytes;

enum CapturedSegment {
    /// The commands with these numbers are queued one by one.
    Eager(Range<usize>),
    Graph {
        stream: Stream,
        graph: GraphExec,
        /// What the transport counted while it was captured.
        sent: Bytes,
    },
}

/// What one device queues for one entry.
pub struct CapturedEntry {
    segments: Vec<CapturedSegment>,
}

fn is_kernel_or_copy(command: &DeviceCommand) -> bool {
    matches!(command.kind, CommandKind::Launch { .. } | CommandKind::Copy { .. })
}

/// How many of the first commands go together: a loop with its body, or the kernels and copies of one stream.
fn stretch_length(commands: &[DeviceCommand]) -> usize {
    let first = &commands[0];
    if let CommandKind::While { length, .. } = first.kind {
        return 1 + length;
    }
    commands.iter().take_while(|command| command.stream == first.stream && is_kernel_or_copy(command)).count().max(1)
}

impl CapturedEntry {
    /// The commands must begin and end on the compute stream, with the others forked from it and joined to it.
    pub fn capture(commands: &[DeviceCommand], device: &mut CudaDevice, transport: &dyn GpuTransport) -> Result<Self> {
        let has_exchanges = commands.iter().any(|command| matches!(command.kind, CommandKind::Exchange(_)));
        let depends_on_data = commands.iter().any(|command| command.kind.depends_on_data());
        let is_one_graph = !depends_on_data && (transport.is_capturable() || !has_exchanges);

        let streams = Arc::clone(&device.streams);
        let mut segments = Vec::new();
        let mut start = 0;
        while start < commands.len() {
            let end = if is_one_graph { commands.len() } else { start + stretch_length(&commands[start..]) };
            let stretch = &commands[start..end];
            // Launching a graph costs about as much as launching one kernel.
            if stretch.len() == 1 || stretch[0].kind.depends_on_data() {
                segments.push(CapturedSegment::Eager(start..end));
            } else {
                let stream = stretch[0].stream;
                let (graph, sent) =
                    streams[stream].capture(|| run_commands(stretch, device, transport, &mut CallLog::default()))?;
                segments.push(CapturedSegment::Graph { stream, graph, sent });
            }
            start = end;
        }
        Ok(Self { segments })
    }

    /// Queues the commands that were captured, and counts the bytes sent.
    pub fn replay(
        &self,
        commands: &[DeviceCommand],
        device: &mut CudaDevice,
        transport: &dyn GpuTransport,
        log: &mut CallLog,
    ) -> Result<Bytes> {
        let mut total_sent = Bytes(0);
        for segment in &self.segments {
            match segment {
                CapturedSegment::Eager(range) => {
                    total_sent += run_commands(&commands[range.clone()], device, transport, log)?;
                }
                CapturedSegment::Graph { stream, graph, sent } => {
                    device.streams[*stream].launch_graph(graph)?;
                    total_sent += *sent;
                }
            }
        }
        Ok(total_sent)
    }
}
