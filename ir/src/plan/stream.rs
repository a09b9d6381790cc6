//! The streams of a device, on which its instructions run side by side.

use serde::{Deserialize, Serialize};
use std::ops::{Index, IndexMut};

/// The instructions of one stream run in order. Only events order those of different streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Stream {
    Compute,
    /// For collectives within a machine, and for those that only move an activation.
    Communication,
    /// For other collectives among machines. They are slow, and those that are needed soon must not queue behind them.
    Network,
    /// For sends and receives between pipeline stages.
    Pipeline,
    /// For routines that gather weights or reduce gradients during the passes of a pipeline. It has communicators of its
    /// own, since NCCL runs the calls of one communicator in order.
    Background,
}

impl Stream {
    pub const ALL: [Self; 5] = [Self::Compute, Self::Communication, Self::Network, Self::Pipeline, Self::Background];
}

/// One value for each stream.
#[derive(Clone, Copy, Debug, Default)]
pub struct PerStream<T>([T; Stream::ALL.len()]);

impl<T> PerStream<T> {
    pub fn new(make: impl FnMut(Stream) -> T) -> Self {
        Self(Stream::ALL.map(make))
    }

    pub fn try_new<E>(make: impl FnMut(Stream) -> Result<T, E>) -> Result<Self, E> {
        let mut values = Stream::ALL.into_iter().map(make).collect::<Result<Vec<T>, E>>()?.into_iter();
        Ok(Self::new(|_| values.next().expect("there is one for each stream")))
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.0.iter()
    }
}

impl<T> Index<Stream> for PerStream<T> {
    type Output = T;

    fn index(&self, stream: Stream) -> &T {
        &self.0[stream as usize]
    }
}

impl<T> IndexMut<Stream> for PerStream<T> {
    fn index_mut(&mut self, stream: Stream) -> &mut T {
        &mut self.0[stream as usize]
    }
}
