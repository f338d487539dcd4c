//! Keeps a secret out of the guest when a server repeats it, as error messages and echo services do.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::header::{HeaderMap, HeaderValue};
use memchr::memmem;
use tokio::time::{Sleep, sleep};

/// A shorter value turns up in other data by chance, and is no secret anyway.
const MIN_HIDDEN: usize = 8;

/// What is held back goes on after this long with nothing to follow it, so that a reply keeps streaming.
const HOLD: Duration = Duration::from_millis(200);

/// Overwrites with as many asterisks, so that no stated length changes.
#[derive(Default)]
pub struct Mask {
    hidden: Vec<String>,
    /// The end of the stream so far, as long as the start of a secret could be.
    tail: Vec<u8>,
    /// How much of that has not been let through.
    held: usize,
}

impl Mask {
    pub fn new(mut hidden: Vec<String>) -> Self {
        hidden.retain(|text| text.len() >= MIN_HIDDEN);
        Self { hidden, ..Self::default() }
    }

    pub fn cover(&self, text: &[u8]) -> Vec<u8> {
        let mut covered = text.to_vec();
        for secret in &self.hidden {
            memmem::find_iter(text, secret).for_each(|at| covered[at..][..secret.len()].fill(b'*'));
        }
        covered
    }

    pub fn cover_headers(&self, headers: &mut HeaderMap) {
        for value in headers.values_mut().filter(|_| !self.hidden.is_empty()) {
            *value = HeaderValue::try_from(self.cover(value.as_bytes())).expect("an asterisk fits anywhere");
        }
    }

    /// All that can be let through now. How much that is must not depend on how a secret begins, or a guest could
    /// test guesses one byte at a time.
    fn feed(&mut self, piece: Bytes) -> Bytes {
        let Some(reach) = self.hidden.iter().map(|secret| secret.len() - 1).max() else { return piece };
        let passed = self.tail.len() - self.held;
        let text = Bytes::from(self.cover(&[&self.tail, &piece[..]].concat()));
        self.tail = text[text.len().saturating_sub(reach)..].into();
        // No secret spans a line's end.
        let open_line = self.tail.iter().rev().take_while(|byte| !byte.is_ascii_control()).count();
        self.held = open_line.min(text.len() - passed);
        text.slice(passed..text.len() - self.held)
    }

    fn release(&mut self) -> Bytes {
        Bytes::copy_from_slice(&self.tail[self.tail.len() - std::mem::take(&mut self.held)..])
    }
}

pub struct Masked {
    body: Incoming,
    mask: Mask,
    silence: Option<Pin<Box<Sleep>>>,
}

impl Masked {
    pub fn new(body: Incoming, mask: Mask) -> Self {
        Self { body, mask, silence: None }
    }
}

impl Body for Masked {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Self { body, mask, silence } = self.get_mut();
        // Trailers are left out.
        let piece = match Pin::new(body).poll_frame(cx)?.map(|frame| frame?.into_data().ok()) {
            Poll::Ready(Some(piece)) => mask.feed(piece),
            other if mask.held == 0 => return other.map(|_| None),
            Poll::Ready(None) => mask.release(),
            Poll::Pending => {
                ready!(silence.get_or_insert_with(|| Box::pin(sleep(HOLD))).as_mut().poll(cx));
                mask.release()
            }
        };
        *silence = None;
        Poll::Ready(Some(Ok(Frame::data(piece))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream() && self.mask.held == 0
    }

    fn size_hint(&self) -> SizeHint {
        self.body
            .size_hint()
            .exact()
            .map_or_default(|left| SizeHint::with_exact(left + self.mask.held as u64))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn what_is_held_back_says_nothing_of_the_secret(one in "[ab]{10}", other in "[ab]{10}", guess in "c{0,12}[ab]{0,9}") {
            let passed = |secret| Mask::new(vec![secret]).feed(guess.clone().into());
            prop_assert_eq!(passed(one), passed(other));
        }

        #[test]
        fn however_a_stream_is_cut_no_secret_passes(secret in "[ab]{8,12}", around in "[abc]{0,30}", size in 1..20usize) {
            let (text, mut mask) = (format!("{around}{secret}{around}{secret}\n"), Mask::new(vec![secret.clone()]));
            let pieces = text.as_bytes().chunks(size).map(|piece| mask.feed(Bytes::copy_from_slice(piece)));
            let passed = String::from_utf8(pieces.flatten().collect()).unwrap();
            prop_assert!(!passed.contains(&secret));
            // Nothing is held back after the line's end, and nothing else changes.
            prop_assert_eq!(passed.len(), text.len());
            prop_assert!(passed.bytes().zip(text.bytes()).all(|(now, before)| now == before || (now == b'*' && before != b'c')));
        }
    }
}
