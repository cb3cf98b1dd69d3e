//! What an operation costs on real stacks, in time and in L0 traps.
#![allow(missing_docs)]

mod l0_traps;

use std::cell::RefCell;
use std::num::NonZeroU8;
use std::time::Duration;

use criterion::measurement::Measurement;
use criterion::{BenchmarkId, Criterion, SamplingMode};
use nestvm::{Bench, Cost, Scenario, WORKLOADS, Workload};

use l0_traps::L0Traps;

const VARIANTS: [&str; 3] = ["off", "fp", "tuned"];

const SCENARIOS: [Scenario; 5] = [
    Scenario::Usual,
    Scenario::ReachHost("relay"),
    Scenario::ReachHost("direct"),
    Scenario::SmallPages,
    Scenario::Guests(NonZeroU8::new(64).unwrap()),
];

/// A stack that is set up only if a benchmark that passes the filter needs it.
struct LazyStack {
    depth: usize,
    scenario: Scenario,
    bench: RefCell<Option<Bench>>,
}

impl LazyStack {
    fn name(&self) -> String {
        let depth = self.depth;
        match self.scenario {
            Scenario::Usual => format!("L{depth}"),
            Scenario::ReachHost(io) => format!("L{depth}-host-{io}"),
            Scenario::SmallPages => format!("L{depth}-small-pages"),
            Scenario::Guests(count) => format!("L{depth}-{count}-guests"),
        }
    }

    fn suits(&self, workload: &Workload) -> bool {
        match self.scenario {
            Scenario::Usual => !workload.is_long(),
            Scenario::ReachHost(_) => !workload.is_long() && workload.can_reach_host(),
            Scenario::SmallPages => workload.name == "pagefault",
            Scenario::Guests(_) => workload.name == "sandbox",
        }
    }

    /// Criterion asks for as little as one operation, which the marks around it would drown, or for
    /// millions. So every sample is the mean of the usual window.
    fn sample(&self, workload: &str, variant: &str) -> anyhow::Result<Cost> {
        let mut slot = self.bench.borrow_mut();
        let bench = match &mut *slot {
            Some(bench) => bench,
            empty => empty.insert(Bench::new(self.depth, self.scenario)?),
        };
        bench.measure(workload, variant)
    }
}

fn measure<M: Measurement + 'static>(
    criterion: Criterion<M>,
    quantity: &str,
    stack: &LazyStack,
    total: impl Fn(Cost, f64) -> M::Value,
) {
    // The warm-up and the sample size are the least that criterion allows: a stack warms itself
    // up, and one sample at L3 takes seconds.
    let mut criterion = criterion
        .without_plots()
        .sample_size(10)
        .warm_up_time(Duration::from_nanos(1))
        .configure_from_args();
    let workloads = WORKLOADS.iter().filter(|it| stack.suits(it));
    for workload in workloads.map(|it| it.name) {
        let mut group = criterion.benchmark_group(format!("{quantity}/{workload}"));
        group.sampling_mode(SamplingMode::Flat);
        for variant in VARIANTS {
            let id = BenchmarkId::new(stack.name(), variant);
            group.bench_function(id, |bencher| {
                bencher.iter_custom(|iterations| match stack.sample(workload, variant) {
                    Ok(cost) => total(cost, iterations as f64),
                    Err(error) => panic!("{error:#}"),
                });
            });
        }
        group.finish();
    }
}

fn main() {
    // The names keep criterion from comparing virtual with real, or partial with complete.
    let time = if Bench::is_emulated() {
        "virtual-time"
    } else {
        "wall-time"
    };
    let traps = if Bench::counts_are_partial() {
        "l0-traps-partial"
    } else {
        "l0-traps"
    };
    for (depth, scenario) in (1..=3).flat_map(|depth| SCENARIOS.map(|it| (depth, it))) {
        let stack = LazyStack {
            depth,
            scenario,
            bench: RefCell::default(),
        };
        measure(Criterion::default(), time, &stack, |cost, ops| {
            cost.time.mul_f64(ops)
        });
        let in_traps = Criterion::default().with_measurement(L0Traps);
        measure(in_traps, traps, &stack, |cost, ops| cost.l0_traps * ops);
    }
}
