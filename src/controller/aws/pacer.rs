//! Paces calls by EC2's published limits, and slows down when throttled, since the account is shared.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

/// Each action's burst and refill per second.
pub fn limit_of(action: &str) -> (f64, f64) {
    match action {
        "RunInstances" | "StartInstances" => (5.0, 2.0),
        "TerminateInstances" => (100.0, 5.0),
        "CreateTags" | "DeleteTags" => (100.0, 10.0),
        "GetProducts" => (10.0, 5.0),
        // STS allows an account 600 calls a second in each region, and other programs need some of them.
        "GetCallerIdentity" => (300.0, 200.0),
        _ if action.starts_with("Describe") || action.starts_with("Get") => (100.0, 20.0),
        _ => (50.0, 5.0),
    }
}

/// EC2 counts a call when it arrives, and one that opens a connection takes longer than those behind it.
const JITTER: Duration = Duration::from_millis(500);

pub struct Pacer {
    burst: f64,
    full_rate: f64,
    bucket: Mutex<Bucket>,
    /// One caller waits at a time. Waits that were reckoned at different rates would end together.
    turn: tokio::sync::Mutex<()>,
}

struct Bucket {
    /// Negative while a caller waits.
    tokens: f64,
    rate: f64,
    filled_at: Instant,
}

impl Pacer {
    pub fn new((burst, rate): (f64, f64)) -> Self {
        let burst = burst - rate * JITTER.as_secs_f64();
        Self {
            burst,
            full_rate: rate,
            bucket: Mutex::new(Bucket { tokens: burst, rate, filled_at: Instant::now() }),
            turn: tokio::sync::Mutex::default(),
        }
    }

    /// Takes a token, and returns how long to wait before spending it.
    fn reserve(&self, now: Instant) -> Duration {
        let mut bucket = self.bucket.lock();
        let refill = now.duration_since(bucket.filled_at).as_secs_f64() * bucket.rate;
        bucket.tokens = (bucket.tokens + refill).min(self.burst) - 1.0;
        bucket.filled_at = now;
        Duration::from_secs_f64((-bucket.tokens).max(0.0) / bucket.rate)
    }

    /// Callers are served in order.
    pub async fn wait(&self) {
        let _turn = self.turn.lock().await;
        let pause = self.reserve(Instant::now());
        if !pause.is_zero() {
            sleep(pause).await;
        }
    }

    pub fn note(&self, was_throttled: bool) {
        let mut bucket = self.bucket.lock();
        if was_throttled {
            bucket.tokens = bucket.tokens.min(0.0);
            bucket.rate = (bucket.rate / 2.0).max(self.full_rate / 8.0);
        } else {
            bucket.rate = (bucket.rate + self.full_rate / 16.0).min(self.full_rate);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spends_the_burst_then_keeps_the_rate_and_halves_it_when_throttled() {
        let pacer = Pacer::new(limit_of("RunInstances"));
        let now = Instant::now();
        let waits: Vec<_> = (0..7).map(|_| pacer.reserve(now).as_millis()).collect();
        assert_eq!(waits, [0, 0, 0, 0, 500, 1000, 1500]);

        let later = now + Duration::from_secs(60);
        assert_eq!(pacer.reserve(later), Duration::ZERO);
        pacer.note(true);
        assert_eq!(pacer.reserve(later), Duration::from_secs(1));
    }

    #[test]
    fn keeps_within_the_limit_when_the_first_calls_arrive_late() {
        for action in
            ["RunInstances", "TerminateInstances", "CreateTags", "DescribeInstances", "ModifyInstanceAttribute"]
        {
            let (burst, rate) = limit_of(action);
            let (pacer, now) = (Pacer::new((burst, rate)), Instant::now());
            for count in 1..200 {
                let since_first_arrival = pacer.reserve(now).saturating_sub(Duration::from_millis(499));
                assert!(f64::from(count) <= burst + rate * since_first_arrival.as_secs_f64(), "{action} {count}");
            }
        }
    }

    #[tokio::test]
    async fn only_the_first_in_line_has_its_wait_reckoned() {
        let pacer = Pacer::new((0.0, 0.001));
        let mut line = Box::pin(futures::future::join_all((0..3).map(|_| pacer.wait())));
        assert!(futures::poll!(&mut line).is_pending());
        assert_eq!(pacer.bucket.lock().tokens, pacer.burst - 1.0);
    }
}
