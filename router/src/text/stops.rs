//! Finds stop strings in a text that arrives in parts, and holds back what may be the start of one.

use std::cmp::Reverse;
use std::sync::Arc;

pub struct StopScanner {
    stops: Arc<[String]>,
    keep_stop: bool,
    /// Always the start of some stop string, so the work for a part does not grow with the text.
    held: String,
}

impl StopScanner {
    /// With `keep_stop`, the text ends after the stop string rather than before it.
    pub fn new(stops: Arc<[String]>, keep_stop: bool) -> Self {
        Self { stops, keep_stop, held: String::new() }
    }

    /// Adds to `text` all that is now certain, and returns the stop string if one ended it.
    pub fn push(&mut self, part: &str, text: &mut String) -> Option<&str> {
        self.held.push_str(part);
        let held = self.held.as_str();
        // The stop that is complete first wins, however the text was cut; then the longest.
        let candidates = self.stops.iter().filter(|stop| stop.len() <= held.len());
        let found = candidates.filter_map(|stop| Some((held.find(stop)? + stop.len(), stop)));
        if let Some((end, stop)) = found.min_by_key(|&(end, stop)| (end, Reverse(stop.len()))) {
            text.push_str(&held[..if self.keep_stop { end } else { end - stop.len() }]);
            self.held.clear();
            return Some(stop);
        }
        let mut starts = held.char_indices().map(|(start, _)| start);
        let open = starts.find(|&at| self.stops.iter().any(|stop| stop.starts_with(&held[at..])));
        let certain = open.unwrap_or(held.len());
        text.push_str(&held[..certain]);
        self.held.drain(..certain);
        None
    }

    /// Ends the text, and gives up what was held back.
    pub fn finish(&mut self, text: &mut String) {
        text.push_str(&std::mem::take(&mut self.held));
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    fn word(rng: &mut StdRng, most: usize) -> String {
        (0..rng.random_range(1..=most)).map(|_| ['a', 'b', 'é'].choose(rng).unwrap()).collect()
    }

    /// Tries every prefix of the text, shortest first.
    fn slowly<'a>(text: &'a str, stops: &[String], keep_stop: bool) -> (&'a str, Option<String>) {
        for prefix in (1..=text.len()).filter_map(|end| text.get(..end)) {
            let ending = stops.iter().filter(|stop| prefix.ends_with(*stop));
            if let Some(stop) = ending.max_by_key(|stop| stop.len()) {
                let kept = if keep_stop { prefix } else { prefix.strip_suffix(stop).unwrap() };
                return (kept, Some(stop.clone()));
            }
        }
        (text, None)
    }

    #[test]
    fn a_text_cut_anywhere_stops_where_the_whole_does() {
        for seed in 0..500 {
            let rng = &mut StdRng::seed_from_u64(seed);
            let stops: Arc<[_]> = (0..rng.random_range(0..4)).map(|_| word(rng, 5)).collect();
            let (whole, keep_stop) = (word(rng, 12), rng.random());
            let cuts: Vec<_> = whole.char_indices().map(|(at, _)| at).collect();
            for (index, &first) in cuts.iter().enumerate() {
                for &second in &cuts[index..] {
                    let mut scanner = StopScanner::new(stops.clone(), keep_stop);
                    let mut text = String::new();
                    let stop = [&whole[..first], &whole[first..second], &whole[second..]]
                        .iter()
                        .find_map(|part| scanner.push(part, &mut text).map(str::to_owned));
                    scanner.finish(&mut text);
                    assert_eq!((&*text, stop), slowly(&whole, &stops, keep_stop), "seed {seed}");
                }
            }
        }
    }

    #[test]
    fn only_the_start_of_a_stop_is_held_back() {
        let (mut scanner, mut text) = (StopScanner::new(["END".into()].into(), false), "".into());
        scanner.push("an EEN", &mut text);
        assert_eq!(text, "an E");
        scanner.push("T", &mut text);
        assert_eq!(text, "an EENT");
    }
}
