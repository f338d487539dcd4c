//! The newest output of a process, addressed by offsets that count from its first byte.

use std::collections::VecDeque;
use std::ops::Range;

use sandfork_protocol::{Channel, MAX_PAYLOAD};

const MAX_BYTES: usize = 1 << 20;
/// Output that changes channel at every byte would otherwise cost far more than its size.
const MAX_RUNS: usize = 32 << 10;

#[derive(Default)]
pub struct Log {
    bytes: VecDeque<u8>,
    /// Where each stretch of one channel ends.
    runs: VecDeque<(u64, Channel)>,
    end: u64,
}

impl Log {
    /// The offsets that are still held.
    pub fn held(&self) -> Range<u64> {
        self.end - self.bytes.len() as u64..self.end
    }

    pub fn append(&mut self, channel: Channel, data: &[u8]) {
        self.bytes.retain_back(MAX_BYTES.saturating_sub(data.len()));
        self.bytes.extend(data);
        self.end += data.len() as u64;
        self.runs.pop_back_if(|run| run.1 == channel);
        self.runs.push_back((self.end, channel));
        while let Some(&(end, _)) = self.runs.front()
            && (end <= self.held().start || self.runs.len() > MAX_RUNS)
        {
            self.runs.pop_front();
            self.bytes.retain_back((self.end - end).try_into().unwrap_or(usize::MAX));
        }
    }

    /// Bytes of one channel from `offset` on. `None` outside what is held.
    pub fn read(&self, offset: u64) -> Option<(Channel, Vec<u8>)> {
        let start = usize::try_from(offset.checked_sub(self.held().start)?).ok()?;
        let &(end, channel) = self.runs.get(self.runs.partition_point(|run| run.0 <= offset))?;
        let length = usize::try_from(end - offset).ok()?.min(MAX_PAYLOAD);
        let (front, back) = self.bytes.as_slices();
        let part = start.checked_sub(front.len()).map_or_else(|| &front[start..], |start| &back[start..]);
        Some((channel, part[..length.min(part.len())].to_vec()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn holds_exactly_the_newest_bytes(pieces in prop::collection::vec((any::<bool>(), 1..MAX_PAYLOAD, any::<u8>()), 0..80)) {
            let (mut log, mut all) = (Log::default(), Vec::new());
            for (error, length, byte) in pieces {
                let channel = if error { Channel::Error } else { Channel::Main };
                log.append(channel, &vec![byte; length]);
                all.extend(std::iter::repeat_n((channel, byte), length));
            }
            let mut read = Vec::new();
            while let Some((channel, data)) = log.read(log.held().start + read.len() as u64) {
                read.extend(data.into_iter().map(|byte| (channel, byte)));
            }
            prop_assert!(read == all[all.len().saturating_sub(MAX_BYTES)..]);
        }
    }
}
