//! `SCHEDULES=100000` runs more seeds, and `SEED=n` just one.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering},
};

use parking_lot::Mutex;

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().expect("a number"))
}

#[test]
fn every_schedule_keeps_the_promises() {
    let seeds = setting("SEED").map_or(0..setting("SCHEDULES").unwrap_or(2000), |seed| seed..seed + 1);
    let next = AtomicU64::new(seeds.start);
    let (counts, failures) = (Mutex::new(BTreeMap::<_, u64>::new()), Mutex::new(Vec::new()));
    let work = || {
        while let seed = next.fetch_add(1, Ordering::Relaxed)
            && seed < seeds.end
            && failures.lock().len() < 10
        {
            let outcome = drover_simulation::run(seed);
            if let Some(report) = outcome.failure {
                eprintln!("{}", report.lines().last().unwrap_or_default());
                failures.lock().push(report);
            }
            outcome.counts.into_iter().for_each(|(what, count)| *counts.lock().entry(what).or_default() += count);
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    let (counts, failures) = (counts.into_inner(), failures.into_inner());
    if let Some(shortest) = failures.iter().min_by_key(|report| report.len()) {
        panic!("{shortest}\nTo trace another: SEED=n cargo test --workspace --test schedules");
    }
    println!("{counts:#?}");

    // A fault that never happens tests nothing.
    if seeds.end - seeds.start >= 2000 {
        let faults = "crash, second leader, watch stalls, event dropped, launch reply lost, launch delayed on its way, \
                      launch repeated, launch refused, partial launch, EC2 fails, API server away, instance killed, \
                      spot instance stopped, admin marks, admin deletes, admin deletes the pool, doomed";
        for fault in faults.split(", ") {
            assert!(counts.get(fault).is_some_and(|count| *count >= 20), "too little of {fault:?}");
        }
    }
}

#[test]
fn a_seed_always_gives_the_same_schedule() {
    for seed in 0..10 {
        assert_eq!(drover_simulation::run(seed).counts, drover_simulation::run(seed).counts);
    }
}
