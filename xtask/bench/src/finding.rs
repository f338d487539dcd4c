//! Samples, and the verdict on them. Less is always better.

use std::time::Instant;

use anyhow::Result;
use serde::Serialize;

pub const MIB: f64 = 1024.0 * 1024.0;

#[derive(Debug, Clone, Default, Serialize)]
pub struct Samples(pub Vec<f64>);

impl Samples {
    pub fn median(&self) -> f64 {
        let sorted = self.sorted();
        sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
    }

    /// By nearest rank, so the largest of fewer than 20.
    pub fn p95(&self) -> f64 {
        self.sorted()[(self.0.len() * 95).div_ceil(100) - 1]
    }

    fn sorted(&self) -> Vec<f64> {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted
    }
}

impl From<f64> for Samples {
    fn from(only: f64) -> Self {
        Self(vec![only])
    }
}

/// The milliseconds that `work` took, and its result.
pub async fn timed<T>(work: impl Future<Output = Result<T>>) -> Result<(f64, T)> {
    let began = Instant::now();
    let result = work.await?;
    Ok((began.elapsed().as_secs_f64() * 1000.0, result))
}

pub async fn time<T>(work: impl Future<Output = Result<T>>) -> Result<f64> {
    Ok(timed(work).await?.0)
}

/// Each round gives one sample of every series, so that noise falls on them alike.
pub async fn interleave<const SERIES: usize>(
    rounds: u32,
    mut round: impl AsyncFnMut() -> Result<[f64; SERIES]>,
) -> Result<[Samples; SERIES]> {
    let mut series = std::array::from_fn(|_| Samples::default());
    for _ in 0..rounds {
        series.iter_mut().zip(round().await?).for_each(|(samples, sample)| samples.0.push(sample));
    }
    Ok(series)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Holds,
    Missed,
    GoalMet,
    GoalMissed,
    NoLimit,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub title: String,
    pub unit: &'static str,
    pub samples: Samples,
    /// The p95 is judged, in place of the median.
    pub by_p95: bool,
    pub baseline_name: String,
    pub baseline_samples: Samples,
    /// The limit is this many times the baseline's median, plus the allowance.
    pub factor: Option<f64>,
    pub allowance: f64,
    /// A goal against a peer, and not a target.
    pub is_goal: bool,
    pub note: Option<String>,
}

impl Finding {
    /// In milliseconds, with no limit yet.
    pub fn new(
        title: impl Into<String>,
        samples: Samples,
        baseline_name: impl Into<String>,
        baseline: Samples,
    ) -> Self {
        Self {
            title: title.into(),
            unit: "ms",
            samples,
            by_p95: false,
            baseline_name: baseline_name.into(),
            baseline_samples: baseline,
            factor: None,
            allowance: 0.0,
            is_goal: false,
            note: None,
        }
    }

    pub fn at_most(self, factor: f64) -> Self {
        Self { factor: Some(factor), ..self }
    }

    pub fn plus(self, allowance: f64) -> Self {
        Self { allowance, ..self }
    }

    pub fn goal_times_better(self, times: f64) -> Self {
        Self { is_goal: true, ..self.at_most(times.recip()) }
    }

    pub fn in_mib(self) -> Self {
        Self { unit: "MiB", ..self }
    }

    pub fn by_p95(self) -> Self {
        Self { by_p95: true, ..self }
    }

    pub fn note(self, note: String) -> Self {
        Self { note: Some(note), ..self }
    }

    fn judged(&self) -> f64 {
        if self.by_p95 { self.samples.p95() } else { self.samples.median() }
    }

    pub fn ratio(&self) -> f64 {
        self.judged() / self.baseline_samples.median()
    }

    pub fn limit(&self) -> Option<f64> {
        Some(self.factor? * self.baseline_samples.median() + self.allowance)
    }

    pub fn verdict(&self) -> Verdict {
        match (self.limit().map(|limit| self.judged() <= limit), self.is_goal) {
            (None, _) => Verdict::NoLimit,
            (Some(true), false) => Verdict::Holds,
            (Some(false), false) => Verdict::Missed,
            (Some(true), true) => Verdict::GoalMet,
            (Some(false), true) => Verdict::GoalMissed,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn statistics_ignore_the_order_of_samples() {
        let hundred = Samples((1..=100).rev().map(f64::from).collect());
        assert_eq!((hundred.median(), hundred.p95()), (50.5, 95.0));
        let three = Samples(vec![9.0, 1.0, 2.0]);
        assert_eq!((three.median(), three.p95()), (2.0, 9.0));
        assert_eq!((Samples::from(4.0).median(), Samples::from(4.0).p95()), (4.0, 4.0));
    }

    #[test]
    fn the_limit_is_a_multiple_of_the_baseline_plus_the_allowance() {
        let finding = || Finding::new("", Samples(vec![15.0, 16.0, 40.0]), "", 10.0.into());
        assert_eq!(finding().verdict(), Verdict::NoLimit);
        assert_eq!(finding().at_most(1.5).verdict(), Verdict::Missed);
        assert_eq!(finding().at_most(1.5).plus(1.0).verdict(), Verdict::Holds);
        assert_eq!(finding().at_most(1.5).plus(1.0).by_p95().verdict(), Verdict::Missed);
        assert_eq!(finding().goal_times_better(2.0).limit(), Some(5.0));
        assert_eq!(finding().goal_times_better(2.0).verdict(), Verdict::GoalMissed);
    }
}
