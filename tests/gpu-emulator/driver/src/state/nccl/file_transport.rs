//! Carries messages between ranks in different processes, as files in a folder that they share.
//!
//! An *endpoint* is a side of a connection: the rank in a collective, and otherwise [`SENDER`] or [`RECEIVER`]. Each
//! endpoint numbers its messages from 0, and the messages with the same number on a connection belong together.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{fs, io};

use super::INVALID_USAGE;
use super::connection::NcclConnection;
use crate::failure::{DriverResult, Failure, Rule};

pub const SENDER: usize = 0;
pub const RECEIVER: usize = 1;

pub struct FileTransport {
    folder: PathBuf,
    ranks: usize,
    /// The number of the next message that this process writes for each connection and endpoint.
    next_numbers: BTreeMap<(NcclConnection, usize), u64>,
}

fn rank_file(rank: usize) -> String {
    format!("rank {rank}")
}

fn message_file(connection: NcclConnection, sequence_number: u64, endpoint: usize) -> String {
    format!("{connection:?} {sequence_number} {endpoint}")
}

impl FileTransport {
    pub fn new(folder: PathBuf, ranks: usize) -> FileTransport {
        FileTransport { folder, ranks, next_numbers: BTreeMap::new() }
    }

    pub fn join(&self, rank: usize, device: usize) -> DriverResult {
        self.write(&rank_file(rank), &device.to_le_bytes())
    }

    /// Fails if two ranks have the same device. All processes are taken to see the same GPUs.
    pub fn have_all_joined(&self) -> DriverResult<bool> {
        let Some(devices) = self.read_all((0..self.ranks).map(rank_file)) else {
            return Ok(false);
        };
        for (rank, device) in devices.iter().enumerate() {
            if devices[..rank].contains(device) {
                return Err(Failure::Code(INVALID_USAGE));
            }
        }
        Ok(true)
    }

    /// Writes the next message of an endpoint, and returns its sequence number.
    pub fn send(&mut self, connection: NcclConnection, endpoint: usize, message: &[u8]) -> DriverResult<u64> {
        let next_number = self.next_numbers.entry((connection, endpoint)).or_default();
        let sequence_number = *next_number;
        *next_number += 1;
        self.write(&message_file(connection, sequence_number, endpoint), message)?;
        Ok(sequence_number)
    }

    /// The message with this number from each endpoint in order, once all have been written.
    pub fn receive_all(&self, connection: NcclConnection, sequence_number: u64) -> Option<Vec<Vec<u8>>> {
        let endpoints = match connection {
            NcclConnection::AllRanks => 0..self.ranks,
            NcclConnection::Pair { .. } => SENDER..RECEIVER + 1,
        };
        self.read_all(endpoints.map(|endpoint| message_file(connection, sequence_number, endpoint)))
    }

    fn write(&self, name: &str, bytes: &[u8]) -> DriverResult {
        self.write_atomically(name, bytes)
            .map_err(|error| Rule::InvalidCall.broken(format_args!("cannot write to the meeting place: {error}")))
    }

    /// Renames a finished draft, so that no other process reads half a file.
    fn write_atomically(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let draft = self.folder.join(format!("{name}.draft"));
        fs::create_dir_all(&self.folder)?;
        fs::write(&draft, bytes)?;
        fs::rename(draft, self.folder.join(name))
    }

    fn read_all(&self, names: impl Iterator<Item = String>) -> Option<Vec<Vec<u8>>> {
        names.map(|name| fs::read(self.folder.join(name)).ok()).collect()
    }
}
