//! Runs the commands of one device, or queues them if it is asynchronous.

use crate::commands::{CommandKind, DeviceCommand, RankExchange};
use crate::device::{CallLog, RuntimeDevice, TimedCommand, Transport};
use crate::error::{Error, Result};
use std::ops::Range;
use tg_ir::plan::Stream;
use tg_ir::units::Bytes;

/// Room for an exchange that differs from one run to the next. It is kept, so that later calls allocate nothing.
#[derive(Debug, Default)]
pub struct ExchangeScratch {
    exchange: RankExchange,
    counts: Vec<i32>,
}

/// Counts the bytes sent.
pub fn run_commands<D: RuntimeDevice>(
    commands: &[DeviceCommand],
    device: &mut D,
    transport: &dyn Transport<D>,
    log: &mut CallLog,
) -> Result<Bytes> {
    let mut runner = CommandRunner { device, transport, log, sent: Bytes(0) };
    runner.run_list(commands, 0)?;
    Ok(runner.sent)
}

struct CommandRunner<'a, D> {
    device: &'a mut D,
    transport: &'a dyn Transport<D>,
    log: &'a mut CallLog,
    sent: Bytes,
}

impl<D: RuntimeDevice> CommandRunner<'_, D> {
    /// `round` is that of the loop that the commands are the body of.
    fn run_list(&mut self, mut commands: &[DeviceCommand], round: u64) -> Result<()> {
        while let Some((command, rest)) = commands.split_first() {
            commands = rest;
            let CommandKind::While { condition, length, most_rounds } = command.kind else {
                self.run_timed(command, round).inspect_err(|error| self.blame(command, error))?;
                continue;
            };
            let body = commands.split_off(..length).expect("the verifier found the body");
            for round in 0..most_rounds {
                let mut value = [0];
                let read = self.transport.read_counts(self.device, command.stream, condition, &mut value);
                read.inspect_err(|error| self.blame(command, error))?;
                if value == [0] {
                    break;
                }
                self.run_list(body, round)?;
            }
        }
        Ok(())
    }

    /// A device that gave up waiting for another is not where the fault is.
    fn blame(&mut self, command: &DeviceCommand, error: &Error) {
        self.log.failed_at = if matches!(error, Error::Abandoned) { None } else { Some(command.position) };
    }

    fn run_timed(&mut self, command: &DeviceCommand, round: u64) -> Result<()> {
        let &DeviceCommand { stream, position, .. } = command;
        let is_timed = self.log.is_timed && !matches!(command.kind, CommandKind::Record(_) | CommandKind::Wait(_));
        if is_timed {
            self.device.timestamp(stream)?;
        }
        let sent = self.run(command, round)?;
        if is_timed {
            self.device.timestamp(stream)?;
            self.log.commands.push(TimedCommand { position, stream, sent, time: Range::default() });
        }
        self.sent += sent;
        Ok(())
    }

    fn run(&mut self, command: &DeviceCommand, round: u64) -> Result<Bytes> {
        let stream = command.stream;
        match &command.kind {
            CommandKind::Exchange(exchange) => return self.exchange(stream, exchange, round),
            CommandKind::Library(call) => return self.transport.library_call(self.device, stream, call),
            CommandKind::Launch { kernel, buffers } => self.device.launch(stream, *kernel, buffers)?,
            CommandKind::Copy { from, to, bytes } => self.device.copy(stream, *from, *to, *bytes)?,
            CommandKind::Record(event) => self.device.record(stream, *event)?,
            CommandKind::Wait(event) => self.device.wait(stream, *event)?,
            CommandKind::While { .. } => unreachable!("the list runs it"),
        }
        Ok(Bytes(0))
    }

    fn exchange(&mut self, stream: Stream, planned: &RankExchange, round: u64) -> Result<Bytes> {
        if planned.ragged.is_none() && round == 0 {
            return self.transport.exchange(self.device, stream, planned);
        }
        let ExchangeScratch { exchange, counts } = &mut self.log.scratch;
        exchange.rank = planned.rank;
        exchange.id = planned.id;
        exchange.round = round;
        exchange.axes.clone_from(&planned.axes);
        exchange.sends.clone_from(&planned.sends);
        exchange.receives.clone_from(&planned.receives);
        if let Some(ragged) = &planned.ragged {
            counts.resize(2 * ragged.group_size, 0);
            self.transport.read_counts(self.device, stream, ragged.counts, counts)?;
            ragged.shorten(exchange, counts);
            let own = ragged.shortened(&ragged.own, counts[ragged.own.from.group_rank]);
            if own.bytes > 0 {
                self.device.copy(stream, own.from.offset, own.to.offset, own.bytes)?;
            }
        }
        self.transport.exchange(self.device, stream, exchange)
    }
}
