//! The handshake of the transports in which a receiver pulls bytes straight from the sender.
//!
//! A sender offers the sends of one exchange, and goes on only when all of them have been taken. A receiver takes from
//! whichever sender is ready first: waiting for them in a fixed order could deadlock a valid plan.

use crate::commands::{CommandLists, PeerTransfer, RankExchange, exchanges};
use crate::error::{Error, Result};
use crate::sync::{CachePadded, Signal, WaitPolicy, lock};
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use tg_ir::units::Bytes;

const NO_OFFER: u64 = u64::MAX;

/// Tells an exchange from the rank's others, and from its earlier rounds, whose offer may still stand for a slower peer.
fn offer(exchange: usize, round: u64) -> u64 {
    round << u32::BITS | exchange as u64
}

/// What one rank shares with its peers.
struct Mailbox {
    /// The [`offer`] whose sends may be taken.
    offered: AtomicU64,
    /// How many of their bytes have been.
    taken_bytes: AtomicU64,
    /// The device waits on this, as a sender and as a receiver.
    signal: Signal,
    /// The receives that the device has yet to take. It is kept here so that an exchange allocates nothing.
    pending_receives: Mutex<Vec<PeerTransfer>>,
}

pub struct Rendezvous {
    /// By rank.
    mailboxes: Vec<CachePadded<Mailbox>>,
    wait_policy: WaitPolicy,
    abandoned: AtomicBool,
}

impl Rendezvous {
    pub fn new(ranks: usize, commands: &CommandLists, wait_policy: WaitPolicy) -> Self {
        let max_receives = exchanges(commands).map(|exchange| exchange.receives.len()).max().unwrap_or(0);
        let mut mailboxes = Vec::with_capacity(ranks);
        for _ in 0..ranks {
            mailboxes.push(CachePadded(Mailbox {
                offered: AtomicU64::new(NO_OFFER),
                taken_bytes: AtomicU64::new(0),
                signal: Signal::default(),
                pending_receives: Mutex::new(Vec::with_capacity(max_receives)),
            }));
        }
        Self { mailboxes, wait_policy, abandoned: AtomicBool::new(false) }
    }

    /// Offers the exchange's sends, calls `pull` for each of its receives while the sender's offer stands, and returns
    /// how many bytes the peers took.
    pub fn exchange(
        &self,
        exchange: &RankExchange,
        mut pull: impl FnMut(&PeerTransfer) -> Result<()>,
    ) -> Result<Bytes> {
        let mailbox = &self.mailboxes[exchange.rank];
        mailbox.offered.store(offer(exchange.id, exchange.round), Release);
        for send in &exchange.sends {
            self.mailboxes[send.to.rank].signal.notify();
        }

        let mut pending = lock(&mailbox.pending_receives);
        pending.clone_from(&exchange.receives);
        while !pending.is_empty() {
            let ready =
                self.wait(mailbox, || pending.iter().position(|receive| self.is_offered(receive, exchange.round)))?;
            let receive = pending.remove(ready);
            pull(&receive)?;
            let sender = &self.mailboxes[receive.from.rank];
            sender.taken_bytes.fetch_add(receive.bytes, Release);
            sender.signal.notify();
        }

        // The commands that follow may overwrite what was offered.
        let offered_bytes: u64 = exchange.sends.iter().map(|send| send.bytes).sum();
        self.wait(mailbox, || (mailbox.taken_bytes.load(Acquire) >= offered_bytes).then_some(()))?;
        mailbox.offered.store(NO_OFFER, Relaxed);
        Ok(Bytes(mailbox.taken_bytes.swap(0, Relaxed)))
    }

    fn is_offered(&self, receive: &PeerTransfer, round: u64) -> bool {
        self.mailboxes[receive.from.rank].offered.load(Acquire) == offer(receive.from.exchange, round)
    }

    fn wait<T>(&self, mailbox: &Mailbox, mut poll: impl FnMut() -> Option<T>) -> Result<T> {
        mailbox.signal.wait(self.wait_policy, || match poll() {
            Some(found) => Some(Ok(found)),
            None if self.abandoned.load(Relaxed) => Some(Err(Error::Abandoned)),
            None => None,
        })
    }

    /// Ends every wait, now and in future, because some device will never arrive.
    pub fn abandon(&self) {
        self.abandoned.store(true, Relaxed);
        for mailbox in &self.mailboxes {
            mailbox.signal.notify();
        }
    }
}
