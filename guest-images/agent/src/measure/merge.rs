//! Joins the measurements of guests that have worked at the same time.

use nestvm_protocol::{Latency, Measurement};

/// Each part's first marks are this level's own. All else is a guest's word.
pub fn merge(mut parts: Vec<Measurement>) -> Measurement {
    if parts.len() < 2 {
        return parts.pop().unwrap_or_default();
    }
    let sum =
        |figure: fn(&Measurement) -> u64| parts.iter().map(figure).fold(0, u64::saturating_add);
    let mut whole = Measurement {
        ops: sum(|part| part.ops),
        elapsed_ns: sum(|part| part.elapsed_ns),
        slowest_ns: (parts.iter().map(|part| part.elapsed_ns / part.ops.max(1))).max(),
        resident_kib: sum(|part| part.resident_kib) / parts.len() as u64,
        latency: latency(&parts),
        ..parts[0].clone()
    };
    let sums = whole.marks.first_mut().into_iter().flatten();
    for (place, sum) in sums.enumerate() {
        let marks = parts[1..]
            .iter()
            .filter_map(|part| part.marks.first()?.get(place));
        marks.for_each(|mark| sum.add(mark));
    }
    whole
}

/// The means of the percentiles, and the longest time of all.
fn latency(parts: &[Measurement]) -> Option<Latency> {
    let each: Vec<_> = parts
        .iter()
        .map(|part| part.latency)
        .collect::<Option<_>>()?;
    let mean =
        |figure: fn(&Latency) -> f64| each.iter().map(figure).sum::<f64>() / each.len() as f64;
    Some(Latency {
        p50: mean(|it| it.p50),
        p99: mean(|it| it.p99),
        max: each.iter().map(|it| it.max).fold(0.0, f64::max),
    })
}

#[test]
fn work_and_traps_add_up_and_the_slowest_guest_shows() {
    use nestvm_protocol::TrapCounters;
    let part = |ops, elapsed_ns, traps, resident_kib| Measurement {
        ops,
        elapsed_ns,
        resident_kib,
        marks: vec![vec![TrapCounters {
            traps,
            ..Default::default()
        }]],
        ..Default::default()
    };
    let whole = merge(vec![part(10, 100, 7, 30), part(2, 90, 5, 50)]);
    assert_eq!(
        whole,
        Measurement {
            slowest_ns: Some(45),
            ..part(12, 190, 12, 40)
        }
    );
    assert_eq!(merge(vec![part(2, 90, 5, 50)]).slowest_ns, None);
    assert_eq!(merge(vec![part(0, u64::MAX, 0, 0); 2]).elapsed_ns, u64::MAX);
}
