//! One side's record of a session: frames not yet acknowledged, and each call's queue and window.
//!
//! It does no I/O. Every limit on what a hostile peer can make this side hold is enforced here.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;

use crate::call::CallError;
use crate::frame::{Frame, Kind, MAX_PAYLOAD, violation};

/// What one call may have sent that its reader has not consumed.
pub const WINDOW: usize = 512 << 10;
/// What a TCP connection keeps to, since there can be a thousand that nobody reads in a small guest.
pub const NARROW_WINDOW: usize = CREDIT_AFTER + MAX_PAYLOAD + 1024;
const CREDIT_AFTER: usize = 64 << 10;
/// Each credit and each wake-up costs the guest an interrupt, so a sender with the whole window gets fewer.
const BATCH: usize = WINDOW / 2;
/// Bulk data waits while this much is unacknowledged, which bounds the queue ahead of a small call.
const BULK_IN_FLIGHT: usize = 1 << 20;
/// Small frames wait too at this much, or enough busy calls would add up to the limit below.
const ALL_IN_FLIGHT: usize = 4 << 20;
/// A peer that leaves this much unacknowledged is broken.
const MAX_RETAINED: usize = 64 << 20;
/// Acknowledgements ride on other frames; past this much, one is sent by itself.
const ACK_AFTER: usize = BATCH;

#[derive(Default)]
struct CallState {
    inbox: VecDeque<Frame>,
    /// Received, and not yet credited back.
    held: usize,
    /// The part of `held` that the reader has taken.
    consumed: usize,
    /// Sent, and not yet credited back.
    spent: usize,
    /// The peer sends with the whole window.
    is_wide: bool,
    /// The reader is in no hurry for data that more will follow.
    gathers: bool,
    peer_closed: bool,
    reader: Option<Waker>,
    writers: Vec<Waker>,
}

impl CallState {
    fn wake(&mut self) {
        self.reader.take().into_iter().chain(self.writers.drain(..)).for_each(Waker::wake);
    }
}

fn enlist(wakers: &mut Vec<Waker>, cx: &Context<'_>) {
    if !wakers.iter().any(|waker| waker.will_wake(cx.waker())) {
        wakers.push(cx.waker().clone());
    }
}

#[derive(Default)]
pub(crate) struct Ledger {
    retained: VecDeque<Frame>,
    retained_cost: usize,
    /// The number of `retained[0]`.
    acknowledged: u64,
    /// The number of the next frame to put on the current link.
    next_to_write: u64,
    received: u64,
    cost_to_acknowledge: usize,
    calls: BTreeMap<u64, CallState>,
    last_call: u64,
    transmitter: Option<Waker>,
    waiting_for_room: Vec<Waker>,
    ended: bool,
}

impl Ledger {
    fn push(&mut self, frame: Frame) {
        if self.ended {
            return;
        }
        self.retained_cost += frame.cost();
        self.retained.push_back(frame);
        if self.retained_cost > MAX_RETAINED {
            self.end();
        }
    }

    pub fn flush(&mut self) {
        self.transmitter.take().into_iter().for_each(Waker::wake);
    }

    pub fn end(&mut self) {
        self.ended = true;
        self.retained.clear();
        self.calls.values_mut().for_each(CallState::wake);
        self.flush();
    }

    pub fn open(&mut self) -> u64 {
        self.last_call += 1;
        // Only the host opens calls, and only the host keeps to the narrow window.
        self.calls.insert(self.last_call, CallState { is_wide: true, ..CallState::default() });
        self.push(Frame::empty(Kind::Open, self.last_call));
        self.last_call
    }

    pub fn close(&mut self, call: u64) {
        if self.calls.remove(&call).is_some_and(|state| !state.peer_closed) {
            self.push(Frame::empty(Kind::Close, call));
            self.flush();
        }
    }

    fn call(&mut self, call: u64) -> &mut CallState {
        self.calls.get_mut(&call).expect("a call is removed only when its last handle drops")
    }

    pub fn gather(&mut self, call: u64) {
        let state = self.call(call);
        (state.is_wide, state.gathers) = (true, true);
    }

    fn gone(&mut self, call: u64) -> Option<CallError> {
        if self.call(call).peer_closed {
            Some(CallError::Closed)
        } else {
            self.ended.then_some(CallError::SessionEnded)
        }
    }

    pub fn poll_gone(&mut self, cx: &Context<'_>, call: u64) -> Poll<CallError> {
        self.gone(call).map(Poll::Ready).unwrap_or_else(|| {
            enlist(&mut self.call(call).writers, cx);
            Poll::Pending
        })
    }

    /// Queues `frame` if its call has room. Nothing is written before the next flush.
    pub fn poll_send(
        &mut self,
        cx: &Context<'_>,
        frame: &Frame,
        window: usize,
    ) -> Poll<Result<(), CallError>> {
        if let Some(error) = self.gone(frame.call) {
            return Poll::Ready(Err(error));
        }
        let room = if frame.payload.len() > 4096 { BULK_IN_FLIGHT } else { ALL_IN_FLIGHT };
        let crowded = self.retained_cost > room;
        let state = self.call(frame.call);
        if crowded || state.spent + frame.cost() > window {
            enlist(&mut state.writers, cx);
            if crowded {
                enlist(&mut self.waiting_for_room, cx);
            }
            self.flush();
            return Poll::Pending;
        }
        state.spent += frame.cost();
        self.push(frame.clone());
        Poll::Ready(Ok(()))
    }

    pub fn poll_receive(&mut self, cx: &Context<'_>, call: u64) -> Poll<Result<Frame, CallError>> {
        let state = self.call(call);
        let Some(frame) = state.inbox.pop_front() else {
            state.reader = Some(cx.waker().clone());
            return self.gone(call).map_or(Poll::Pending, |error| Poll::Ready(Err(error)));
        };
        state.consumed += frame.cost();
        if state.consumed >= if state.is_wide { BATCH } else { CREDIT_AFTER } && !state.peer_closed {
            let credit = std::mem::take(&mut state.consumed);
            state.held -= credit;
            let payload = Bytes::copy_from_slice(&(credit as u64).to_le_bytes());
            self.push(Frame { kind: Kind::Credit, call, payload });
            self.flush();
        }
        Poll::Ready(Ok(frame))
    }

    /// Starts a new link, and returns the number of its first frame.
    pub fn rewind(&mut self) -> u64 {
        self.next_to_write = self.acknowledged;
        // The greeting must go out even with no frame to replay, and the last acknowledgement may be lost.
        self.cost_to_acknowledge = ACK_AFTER;
        self.acknowledged
    }

    /// Moves every unwritten frame to `batch`, and returns the acknowledgement that they carry.
    pub fn poll_batch(&mut self, cx: &Context<'_>, batch: &mut Vec<Frame>) -> Poll<io::Result<u64>> {
        if self.ended {
            return Poll::Ready(Err(io::Error::other(CallError::SessionEnded)));
        }
        // Frames acknowledged before this link replayed them are gone. Empty ones keep their numbers.
        let forgotten = self.acknowledged.saturating_sub(self.next_to_write);
        batch.extend((0..forgotten).map(|_| Frame::empty(Kind::End, 0)));
        let written = self.next_to_write.saturating_sub(self.acknowledged);
        batch.extend(self.retained.range(usize::try_from(written).map_err(io::Error::other)?..).cloned());
        self.next_to_write += batch.len() as u64;
        if batch.is_empty() {
            if self.cost_to_acknowledge < ACK_AFTER {
                self.transmitter = Some(cx.waker().clone());
                return Poll::Pending;
            }
            batch.push(Frame::empty(Kind::Ack, 0));
        }
        self.cost_to_acknowledge = 0;
        Poll::Ready(Ok(self.received))
    }

    pub fn acknowledge(&mut self, received: u64) -> io::Result<()> {
        if self.ended {
            return Err(io::Error::other(CallError::SessionEnded));
        }
        while self.acknowledged < received {
            let frame =
                self.retained.pop_front().ok_or_else(|| violation("an unsent frame was acknowledged"))?;
            self.retained_cost -= frame.cost();
            self.acknowledged += 1;
        }
        if self.retained_cost <= BULK_IN_FLIGHT {
            self.waiting_for_room.drain(..).for_each(Waker::wake);
        }
        Ok(())
    }

    /// Takes in the peer's frame `number`, and returns the call that it opens, if any.
    pub fn deliver(&mut self, number: u64, frame: Frame) -> io::Result<Option<u64>> {
        if number > self.received {
            return Err(violation("frames are missing"));
        }
        self.cost_to_acknowledge += frame.cost();
        if self.cost_to_acknowledge >= ACK_AFTER {
            self.flush();
        }
        if number < self.received {
            return Ok(None);
        }
        self.received += 1;
        if frame.kind == Kind::Open {
            if frame.call <= self.last_call {
                return Err(violation("a call id was used again"));
            }
            self.last_call = frame.call;
            self.calls.insert(frame.call, CallState::default());
            return Ok(Some(frame.call));
        }
        // Frames cross a close in flight.
        let Some(state) = self.calls.get_mut(&frame.call) else { return Ok(None) };
        match frame.kind {
            Kind::Ack | Kind::Open => {}
            Kind::Close => {
                state.peer_closed = true;
                state.wake();
            }
            Kind::Credit => {
                let credit = frame.payload[..].try_into().ok().map(usize::from_le_bytes);
                let left = credit.and_then(|credit| state.spent.checked_sub(credit));
                state.spent = left.ok_or_else(|| violation("more was credited than sent"))?;
                state.writers.drain(..).for_each(Waker::wake);
            }
            Kind::MessageStart | Kind::Message | Kind::Data | Kind::ErrorData | Kind::End => {
                state.held += frame.cost();
                if state.held > WINDOW {
                    return Err(violation("a call's window was overrun"));
                }
                let can_wait = state.gathers && frame.kind == Kind::Data && state.held < BATCH;
                state.inbox.push_back(frame);
                state.reader.take_if(|_| !can_wait).into_iter().for_each(Waker::wake);
            }
        }
        Ok(None)
    }
}
