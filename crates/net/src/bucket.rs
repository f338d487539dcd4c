//! A token bucket that holds one second's worth.

use std::time::{Duration, Instant};

const CAPACITY: Duration = Duration::from_secs(1);

pub struct Bucket {
    per_second: u64,
    /// When it will be full again.
    full_at: Instant,
}

impl Bucket {
    pub fn new(per_second: u64) -> Self {
        Self { per_second, full_at: Instant::now() }
    }

    /// Takes the tokens even if they are not there yet, and says how long it is until they would have been.
    pub fn take(&mut self, tokens: usize, now: Instant) -> Duration {
        self.full_at =
            self.full_at.max(now) + Duration::from_secs_f64(tokens as f64 / self.per_second as f64);
        (self.full_at - now).saturating_sub(CAPACITY)
    }

    /// Takes one token if it is there.
    pub fn try_take(&mut self, now: Instant) -> bool {
        self.full_at < now + CAPACITY && {
            self.take(1, now);
            true
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_one_seconds_burst_it_keeps_the_rate() {
        let (mut bucket, began) = (Bucket::new(1000), Instant::now());
        let ended = (0..30).fold(began, |now, _| now + bucket.take(250, now));
        assert_eq!(ended - began, Duration::from_millis(6500));
        assert!(!bucket.try_take(ended));
        assert!(bucket.try_take(ended + Duration::from_millis(1)));
    }
}
