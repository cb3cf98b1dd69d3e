//! What repeated wall-clock measurements can and cannot tell apart.

use serde::{Deserialize, Serialize};
use statrs::distribution::{ContinuousCDF, StudentsT};
use statrs::statistics::Statistics;

/// A matrix holds many comparisons, and at the usual 95% one in twenty would be a false alarm.
pub const CONFIDENCE: f64 = 0.99;

/// The time per operation in each repetition. The other fields follow from those, given two.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Timing {
    pub samples_ns: Vec<f64>,
    pub stdev_ns: Option<f64>,
    /// The confidence interval of the mean.
    pub ci99_ns: Option<[f64; 2]>,
}

/// How a second set of samples differs from a first.
#[derive(Debug)]
pub struct Difference {
    /// Between the means, in pooled standard deviations. `None` if nothing varied.
    pub deviations: Option<f64>,
    pub is_significant: bool,
}

impl Timing {
    pub fn of(samples_ns: Vec<f64>) -> Self {
        let summary = Summary::of(&samples_ns);
        let interval = |summary: &Summary| {
            let margin = critical_t(summary.count - 1.0) * summary.variance_of_mean().sqrt();
            [summary.mean - margin, summary.mean + margin]
        };
        Self {
            stdev_ns: summary.as_ref().map(|summary| summary.variance.sqrt()),
            ci99_ns: summary.as_ref().map(interval),
            samples_ns,
        }
    }

    /// Welch's t-test, which does not assume equal spreads. It needs two samples on each side.
    pub fn difference_to(&self, after: &Self) -> Option<Difference> {
        let both = [
            Summary::of(&self.samples_ns)?,
            Summary::of(&after.samples_ns)?,
        ];
        let sum = |term: fn(&Summary) -> f64| both.iter().map(term).sum::<f64>();
        let change = both[1].mean - both[0].mean;
        let variance = sum(Summary::variance_of_mean);
        if variance == 0.0 {
            return Some(Difference {
                deviations: None,
                is_significant: change != 0.0,
            });
        }
        let freedom =
            variance.powi(2) / sum(|side| side.variance_of_mean().powi(2) / (side.count - 1.0));
        let pooled = sum(|side| side.variance * (side.count - 1.0)) / sum(|side| side.count - 1.0);
        Some(Difference {
            deviations: Some(change / pooled.sqrt()),
            is_significant: change.abs() > critical_t(freedom) * variance.sqrt(),
        })
    }
}

struct Summary {
    count: f64,
    mean: f64,
    variance: f64,
}

impl Summary {
    fn of(samples: &[f64]) -> Option<Self> {
        (samples.len() > 1).then(|| Self {
            count: samples.len() as f64,
            mean: samples.mean(),
            variance: samples.variance(),
        })
    }

    fn variance_of_mean(&self) -> f64 {
        self.variance / self.count
    }
}

fn critical_t(freedom: f64) -> f64 {
    let two_sided = (1.0 + CONFIDENCE) / 2.0;
    StudentsT::new(0.0, 1.0, freedom).map_or(f64::INFINITY, |t| t.inverse_cdf(two_sided))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_agrees_with_the_tables() {
        // The t table gives 4.604 for 4 degrees of freedom.
        let timing = Timing::of(vec![8.0, 9.0, 10.0, 11.0, 12.0]);
        assert!((timing.stdev_ns.unwrap() - 2.5f64.sqrt()).abs() < 1e-9);
        let [low, high] = timing.ci99_ns.unwrap();
        let margin = 4.604 * 0.5f64.sqrt();
        assert!((low + margin - 10.0).abs() < 0.001 && (high - margin - 10.0).abs() < 0.001);
        assert_eq!(Timing::of(vec![1.0]).ci99_ns, None);
    }

    #[test]
    fn noise_is_rarely_significant_and_a_real_change_nearly_always() {
        let mut random = fastrand::Rng::with_seed(5);
        let mut alarms = |shift: f64| {
            let mut timing = |mean: f64| {
                // Twelve uniform numbers have a variance of one.
                let sample = |_| mean + (0..12).map(|_| random.f64()).sum::<f64>();
                Timing::of((0..10).map(sample).collect())
            };
            let trials = (0..1000).map(|_| timing(100.0).difference_to(&timing(100.0 + shift)));
            trials
                .flatten()
                .filter(|found| found.is_significant)
                .count()
        };
        assert!((2..=20).contains(&alarms(0.0)));
        assert!(alarms(2.5) > 970);
    }
}
