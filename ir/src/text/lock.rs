//! The text of a lock: one decision on each line.

use super::layouts::ParsedMeshAxes;
use super::tokens::{TextResult, TokenReader, quote_name};
use super::{TextError, commas, layouts};
use crate::layout::Mesh;
use crate::lock::{DecisionSource, Lock, LockSubject, LockedCollectives, LockedEntry, LockedLayout};
use crate::units::Bytes;
use std::fmt;

/// The version of the format, which a lock's first line gives.
pub const VERSION: u32 = 1;

impl fmt::Display for LockSubject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (keyword, name) = match self {
            Self::Param(name) => ("param", name),
            Self::State(name) => ("state", name),
            Self::Input(name) => ("input", name),
            Self::Output(name) => ("output", name),
            Self::Op(name) => ("op", name),
        };
        write!(f, "{keyword} {}", quote_name(name))
    }
}

impl fmt::Display for LockedCollectives {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let axes = commas(self.axes.iter().map(|axis| quote_name(axis)));
        write!(f, "{} of {} B over ({axes}): {}", self.kind, self.bytes.0, self.count)
    }
}

/// Layouts are spelt against a mesh's axes alone.
fn mesh_without_devices(lock: &Lock) -> Mesh {
    Mesh { axes: lock.axes.clone(), devices: vec![] }
}

/// The line of one decision.
pub fn layout_line(lock: &Lock, LockedLayout { subject, ty, layout, .. }: &LockedLayout) -> String {
    format!("{subject}: {ty} in {}", layouts::layout(layout, &ty.shape, &mesh_without_devices(lock)))
}

pub fn print(lock: &Lock) -> String {
    let mut lines = vec![format!("tg-lock {VERSION}"), format!("mesh {}", layouts::mesh_axes(&lock.axes))];
    if !lock.strategy.is_empty() {
        lines.push(format!("strategy {}", quote_name(&lock.strategy)));
    }
    for decision in &lock.storage {
        lines.push(layout_line(lock, decision));
    }
    for entry in &lock.entries {
        lines.push(format!("\nentry {} {{", quote_name(&entry.name)));
        for collectives in &entry.collectives {
            lines.push(format!("  {collectives}"));
        }
        for decision in &entry.values {
            lines.push(format!("  {}", layout_line(lock, decision)));
        }
        lines.push("}".into());
    }
    lines.join("\n") + "\n"
}

impl TokenReader<'_> {
    /// What follows the keyword of a layout's line. `subject` is the kind of thing that the keyword names.
    fn locked_layout(&mut self, subject: fn(String) -> LockSubject, mesh: &Mesh) -> TextResult<LockedLayout> {
        let source = DecisionSource::File(self.line);
        let subject = subject(self.name()?);
        let ty = self.ty()?;
        self.expect("in")?;
        let layout = self.layout(&ty.shape, mesh)?;
        Ok(LockedLayout { subject, ty, layout, source })
    }

    /// A line such as `all_reduce of 512 B over (data): 3`.
    fn locked_collectives(&mut self) -> TextResult<LockedCollectives> {
        let kind = self.parsed("`input`, `output`, `op`, a kind of collective or `}`")?;
        let source = DecisionSource::File(self.line);
        let bytes = Bytes(self.labelled("of")?);
        self.expect("B")?;
        self.expect("over")?;
        let axes = self.list("()", Self::name)?;
        let count = self.labelled(":")?;
        Ok(LockedCollectives { kind, axes, bytes, count, source })
    }

    fn locked_entry(&mut self, mesh: &Mesh) -> TextResult<LockedEntry> {
        let mut entry = LockedEntry { name: self.name()?, ..LockedEntry::default() };
        self.expect("{")?;
        while !self.take("}") {
            if self.take("input") {
                entry.values.push(self.locked_layout(LockSubject::Input, mesh)?);
            } else if self.take("output") {
                entry.values.push(self.locked_layout(LockSubject::Output, mesh)?);
            } else if self.take("op") {
                entry.values.push(self.locked_layout(LockSubject::Op, mesh)?);
            } else {
                entry.collectives.push(self.locked_collectives()?);
            }
        }
        Ok(entry)
    }
}

/// Reads the lock in `text`, which errors call `file`.
pub fn parse(file: &str, text: &str) -> Result<Lock, TextError> {
    let mut reader = TokenReader::new(file, text);
    if !reader.take("tg-lock") {
        return reader.expected(&format!("`tg-lock {VERSION}` at the start of a lock, as --write-lock writes it"));
    }
    let version: u64 = reader.number()?;
    if version != VERSION.into() {
        return reader.refuse(format!("the lock has version {version}, but this tg reads version {VERSION}"));
    }
    reader.expect("mesh")?;
    let ParsedMeshAxes { axes, device_count } = reader.mesh_axes()?;
    if device_count as usize > Mesh::MAX_DEVICES {
        return reader.refuse(format!("no topology has more than {} devices", Mesh::MAX_DEVICES));
    }
    let strategy = if reader.take("strategy") { reader.name()? } else { String::new() };
    let mut lock = Lock { axes, strategy, ..Lock::default() };
    let mesh = mesh_without_devices(&lock);
    while !reader.is_done() {
        if reader.take("param") {
            lock.storage.push(reader.locked_layout(LockSubject::Param, &mesh)?);
        } else if reader.take("state") {
            lock.storage.push(reader.locked_layout(LockSubject::State, &mesh)?);
        } else if reader.take("entry") {
            lock.entries.push(reader.locked_entry(&mesh)?);
        } else {
            return reader.expected("`param`, `state` or `entry`");
        }
    }
    Ok(lock)
}
