//! Keeps a secret out of the guest when a server repeats it, as error messages and echo services do.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::header::{HeaderMap, HeaderValue};
use memchr::memmem;

/// A shorter value turns up in other data by chance, and is no secret anyway.
const MIN_HIDDEN: usize = 8;

/// Overwrites with as many asterisks, so that no stated length changes.
#[derive(Default)]
pub struct Mask {
    hidden: Vec<String>,
    /// The end of the stream so far, for as long as it may be the start of a secret.
    held: Vec<u8>,
}

impl Mask {
    pub fn new(mut hidden: Vec<String>) -> Self {
        hidden.retain(|text| text.len() >= MIN_HIDDEN);
        Self { hidden, held: Vec::new() }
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

    /// All that can be let through now.
    fn feed(&mut self, piece: Bytes) -> Bytes {
        if self.hidden.is_empty() {
            return piece;
        }
        self.held.extend_from_slice(&piece);
        let mut covered = self.cover(&self.held);
        let starts = self.hidden.iter().filter_map(|secret| {
            let mut tails = covered.len().saturating_sub(secret.len() - 1)..covered.len();
            tails.find(|&at| secret.as_bytes().starts_with(&covered[at..]))
        });
        self.held = covered.split_off(starts.min().unwrap_or(covered.len()));
        covered.into()
    }
}

pub struct Masked {
    pub body: Incoming,
    pub mask: Mask,
}

impl Body for Masked {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        // Trailers are left out.
        let piece = match ready!(Pin::new(&mut self.body).poll_frame(cx)?).map(Frame::into_data) {
            Some(Ok(piece)) => self.mask.feed(piece),
            _ if self.mask.held.is_empty() => return Poll::Ready(None),
            _ => std::mem::take(&mut self.mask.held).into(),
        };
        Poll::Ready(Some(Ok(Frame::data(piece))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream() && self.mask.held.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        self.body
            .size_hint()
            .exact()
            .map_or_default(|left| SizeHint::with_exact(left + self.mask.held.len() as u64))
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
