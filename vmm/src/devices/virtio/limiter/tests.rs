//! The buckets, on a clock that the tests turn.

use std::time::Duration;

use super::Allowance;
use crate::config::{RateLimiter, TokenBucket};
use crate::devices::virtio::testing::{bucket, random};

fn allowance(bandwidth: Option<TokenBucket>, ops: Option<TokenBucket>) -> Allowance {
    let mut allowance = Allowance::default();
    allowance.update(&RateLimiter { bandwidth, ops });
    allowance
}

/// How many requests of this size pass, up to 1000, while the clock stands still.
fn drain(allowance: &mut Allowance, bytes: u64) -> usize {
    let passes = |_: &u32| allowance.spend(bytes).is_ok();
    (0..1000).take_while(passes).count()
}

#[test]
fn a_bucket_starts_full_refills_evenly_and_overflows() {
    let mut limit = allowance(bucket(100, 1000), None);
    assert_eq!(drain(&mut limit, 10), 10);
    for (millis, requests) in [(50, 0), (51, 1), (300, 3), (60_000, 10)] {
        limit.refill(Duration::from_millis(millis));
        assert_eq!(drain(&mut limit, 10), requests);
    }
}

#[test]
fn the_burst_is_spent_first_and_never_returns() {
    let with_burst = |bucket| TokenBucket {
        one_time_burst: Some(55),
        ..bucket
    };
    let mut limit = allowance(bucket(100, 1000).map(with_burst), None);
    assert_eq!(limit.spend(50), Ok(()));
    limit.refill(Duration::from_secs(9));
    assert_eq!(drain(&mut limit, 15), 7);
    limit.refill(Duration::from_secs(9));
    assert_eq!(drain(&mut limit, 15), 6);
}

#[test]
fn a_request_needs_both_buckets_and_a_refusal_costs_nothing() {
    let mut limit = allowance(bucket(100, 1000), bucket(4, 1000));
    assert_eq!(drain(&mut limit, 60), 1);
    assert_eq!(drain(&mut limit, 1), 3);
    assert!(limit.spend(37).is_err());
    limit.update(&RateLimiter {
        bandwidth: None,
        ops: bucket(0, 0),
    });
    assert_eq!(drain(&mut limit, 1), 37);
}

#[test]
fn an_oversized_request_passes_and_its_debt_is_waited_out() {
    let mut limit = allowance(bucket(100, 1000), None);
    assert_eq!(limit.spend(350), Ok(()));
    assert_eq!(limit.spend(350), Err(Duration::from_millis(2500)));
    assert_eq!(limit.spend(50), Err(Duration::from_secs(3)));
}

#[test]
fn a_zero_size_or_time_is_no_limit() {
    assert!(allowance(bucket(0, 5), bucket(5, 0)).is_unlimited());
}

#[test]
fn a_short_bucket_is_retried_ten_times_a_second() {
    let mut limit = allowance(None, bucket(500, 1000));
    assert_eq!(drain(&mut limit, 0), 500);
    assert_eq!(limit.spend(0), Err(Duration::from_millis(100)));
}

#[test]
fn the_rate_holds_whatever_the_bucket_and_the_requests() {
    let mut next = random(4);
    for millis in [1, 10, 100, 1000] {
        for largest in [10, 1000, 20_000] {
            let mut limit = allowance(bucket(1000, millis), None);
            let (mut sent, mut elapsed) = (0, Duration::ZERO);
            while sent < 1_000_000 {
                let bytes = 1 + next() % largest;
                while let Err(wait) = limit.spend(bytes) {
                    limit.refill(wait);
                    elapsed += wait;
                }
                sent += bytes;
            }
            let share = (sent * millis) as f64 / 1e6 / elapsed.as_secs_f64();
            assert!((0.97..1.03).contains(&share), "{millis} {largest}: {share}");
        }
    }
}

#[test]
fn extreme_settings_give_waits_that_a_timer_accepts() {
    for (size, millis) in [(1, 1), (1, u64::MAX), (u64::MAX, 1), (u64::MAX, u64::MAX)] {
        let mut limit = allowance(bucket(size, millis), None);
        assert_eq!(limit.spend(u64::MAX), Ok(()));
        let wait = limit.spend(1).unwrap_err();
        assert!(!wait.is_zero() && wait.as_secs() <= 3600, "{wait:?}");
    }
}
