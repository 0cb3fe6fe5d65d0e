//! How fast tokens are generated. Time without requests does not count.

use std::time::{Duration, Instant};

const WINDOW: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Throughput {
    /// When the open window began, and its tokens.
    window: Option<(Instant, usize)>,
    /// Tokens a second in the last window that closed.
    pub last: f64,
}

impl Throughput {
    /// Takes in the tokens since the last call, and whether there are requests now.
    pub fn record(&mut self, now: Instant, tokens: usize, busy: bool) {
        let (start, count) = self.window.get_or_insert((now, 0));
        *count += tokens;
        let span = now - *start;
        if span >= WINDOW || !busy {
            if *count > 0 && !span.is_zero() {
                self.last = *count as f64 / span.as_secs_f64();
            }
            self.window = busy.then_some((now, 0));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_closes_when_it_is_full_or_the_work_ends() {
        let (start, mut throughput) = (Instant::now(), Throughput::default());
        for (millis, tokens, busy, rate) in [
            (0, 0, true, 0.0),
            (500, 10, true, 0.0),
            (1000, 20, true, 30.0),
            (1250, 5, false, 20.0),
            (9000, 0, true, 20.0),
            (9500, 50, false, 100.0),
        ] {
            throughput.record(start + Duration::from_millis(millis), tokens, busy);
            assert_eq!(throughput.last, rate);
        }
    }
}
