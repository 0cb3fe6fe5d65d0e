//! Finds stop patterns in a text that arrives in parts. A byte costs one step of an automaton,
//! whatever the pattern and however long the text.

use std::sync::Arc;

use anyhow::Result;
use regex_automata::dfa::{Automaton, StartKind, dense};
use regex_automata::nfa::thompson;
use regex_automata::util::primitives::StateID;
use regex_automata::util::start;

/// For the automaton, and for each stage of making it.
const MAX_BYTES: usize = 4 << 20;

/// A place in a text. Clones share the automaton.
#[derive(Clone)]
pub struct PatternScanner {
    patterns: Arc<[String]>,
    automaton: Arc<dense::DFA<Vec<u32>>>,
    state: StateID,
}

impl PatternScanner {
    pub fn new(patterns: Arc<[String]>) -> Result<Self> {
        let limits = dense::Config::new()
            .start_kind(StartKind::Unanchored)
            .dfa_size_limit(Some(MAX_BYTES))
            .determinize_size_limit(Some(MAX_BYTES));
        let automaton = dense::Builder::new()
            .configure(limits)
            .thompson(thompson::Config::new().nfa_size_limit(Some(MAX_BYTES)))
            .build_many(&patterns)?;
        let state = automaton.start_state(&start::Config::new())?;
        Ok(Self { patterns, automaton: Arc::new(automaton), state })
    }

    pub fn bytes(&self) -> usize {
        self.automaton.memory_usage()
    }

    /// The pattern that the text has a match for with this part, if it were to end there.
    pub fn push(&mut self, part: &str) -> Option<&str> {
        let Self { patterns, automaton, state } = self;
        let found = |state| {
            let index = automaton.is_match_state(state).then(|| automaton.match_pattern(state, 0));
            index.map(|index| patterns[index.as_usize()].as_str())
        };
        // The automaton shows a match one step after its end.
        let inside = part.bytes().find_map(|byte| {
            *state = automaton.next_state(*state, byte);
            found(*state)
        });
        inside.or_else(|| found(automaton.next_eoi_state(*state)))
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;
    use regex_automata::meta::Regex;

    use super::*;

    #[test]
    fn a_text_cut_anywhere_stops_at_the_first_part_that_a_search_finds_a_match_in() {
        for pattern in ["ab", "a.*éé", "^ba", r"b\n$", "(a|é){3}", "(?i)BÉ+A", "(?m)^é"] {
            let fresh = PatternScanner::new(["z".into(), pattern.into()].into()).unwrap();
            let search = Regex::new(pattern).unwrap();
            for seed in 0..100 {
                let rng = &mut StdRng::seed_from_u64(seed);
                let (mut scanner, mut text) = (fresh.clone(), String::new());
                while text.len() < 30 && !search.is_match(&text) {
                    let length = rng.random_range(0..4);
                    let part: String =
                        (0..length).map(|_| ['a', 'b', 'é', '\n'].choose(rng).unwrap()).collect();
                    text += &part;
                    let expected = search.is_match(&text).then_some(pattern);
                    assert_eq!(scanner.push(&part), expected, "{pattern} in {text:?}");
                }
            }
        }
    }
}
