//! The text of a lock: one decision on each line.

use super::tokens::{Read, Reader, name};
use super::{TextError, commas, layouts};
use crate::layout::Mesh;
use crate::lock::{DecisionSource, Lock, LockSubject, LockedCollectives, LockedEntry, LockedLayout};
use crate::units::Bytes;
use std::fmt;

/// The version of the format, which a lock's first line gives.
pub const VERSION: u32 = 1;

impl fmt::Display for LockSubject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (role, own) = match self {
            Self::Param(own) => ("param", own),
            Self::State(own) => ("state", own),
            Self::Input(own) => ("input", own),
            Self::Output(own) => ("output", own),
            Self::Op(own) => ("op", own),
        };
        write!(f, "{role} {}", name(own))
    }
}

impl fmt::Display for LockedCollectives {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let axes = commas(self.axes.iter().map(|axis| name(axis)));
        write!(f, "{} of {} B over ({axes}): {}", self.kind, self.bytes.0, self.count)
    }
}

/// Layouts are spelt against a mesh's axes alone.
fn mesh(lock: &Lock) -> Mesh {
    Mesh { axes: lock.axes.clone(), devices: vec![] }
}

/// The line of one decision.
pub fn laid(lock: &Lock, LockedLayout { subject, ty, layout, .. }: &LockedLayout) -> String {
    format!("{subject}: {ty} in {}", layouts::layout(layout, &ty.shape, &mesh(lock)))
}

pub fn print(lock: &Lock) -> String {
    let axes = commas(lock.axes.iter().map(|axis| format!("{}: {}", name(&axis.name), axis.size)));
    let mut lines = vec![format!("tg-lock {VERSION}"), format!("mesh {{{axes}}}")];
    lines.extend((!lock.strategy.is_empty()).then(|| format!("strategy {}", name(&lock.strategy))));
    lines.extend(lock.storage.iter().map(|each| laid(lock, each)));
    for entry in &lock.entries {
        lines.push(format!("\nentry {} {{", name(&entry.name)));
        lines.extend(entry.collectives.iter().map(|each| format!("  {each}")));
        lines.extend(entry.values.iter().map(|each| format!("  {}", laid(lock, each))));
        lines.push("}".into());
    }
    lines.join("\n") + "\n"
}

/// A word that begins a line, and the subject that it makes of a name.
type Role = (&'static str, fn(String) -> LockSubject);

impl Reader<'_> {
    /// The next decision, if it begins with one of `roles`.
    fn laid(&mut self, roles: &[Role], mesh: &Mesh) -> Read<Option<LockedLayout>> {
        let Some((_, subject)) = roles.iter().find(|role| self.take(role.0)) else { return Ok(None) };
        let (whence, subject, ty) = (DecisionSource::File(self.line), subject(self.name()?), self.ty()?);
        self.expect("in")?;
        Ok(Some(LockedLayout { layout: self.layout(&ty.shape, mesh)?, subject, ty, source: whence }))
    }

    fn tally(&mut self) -> Read<LockedCollectives> {
        let kind = self.parsed("`input`, `output`, `op`, a kind of collective or `}`")?;
        let (whence, bytes) = (DecisionSource::File(self.line), Bytes(self.labelled("of")?));
        ["B", "over"].into_iter().try_for_each(|word| self.expect(word))?;
        Ok(LockedCollectives {
            kind,
            bytes,
            axes: self.list("()", Self::name)?,
            count: self.labelled(":")?,
            source: whence,
        })
    }

    fn locked_entry(&mut self, mesh: &Mesh) -> Read<LockedEntry> {
        let mut entry = LockedEntry { name: self.name()?, ..LockedEntry::default() };
        self.expect("{")?;
        while !self.take("}") {
            match self.laid(
                &[("input", LockSubject::Input), ("output", LockSubject::Output), ("op", LockSubject::Op)],
                mesh,
            )? {
                Some(laid) => entry.values.push(laid),
                None => entry.collectives.push(self.tally()?),
            }
        }
        Ok(entry)
    }
}

/// Reads the lock in `text`, which errors call `file`.
pub fn parse(file: &str, text: &str) -> Result<Lock, TextError> {
    let mut reader = Reader::new(file, text);
    if !reader.take("tg-lock") {
        return reader.expected(&format!("`tg-lock {VERSION}` at the start of a lock, as --write-lock writes it"));
    }
    let version: u64 = reader.number()?;
    if version != VERSION.into() {
        return reader.refuse(format!("the lock has version {version}, but this tg reads version {VERSION}"));
    }
    reader.expect("mesh")?;
    let (axes, devices) = reader.axes()?;
    if devices as usize > Mesh::MAX_DEVICES {
        return reader.refuse(format!("no topology has more than {} devices", Mesh::MAX_DEVICES));
    }
    let strategy = if reader.take("strategy") { reader.name()? } else { String::new() };
    let mut lock = Lock { axes, strategy, ..Lock::default() };
    let mesh = mesh(&lock);
    while !reader.is_done() {
        match reader.laid(&[("param", LockSubject::Param), ("state", LockSubject::State)], &mesh)? {
            Some(laid) => lock.storage.push(laid),
            None if reader.take("entry") => lock.entries.push(reader.locked_entry(&mesh)?),
            None => return reader.expected("`param`, `state` or `entry`"),
        }
    }
    Ok(lock)
}
