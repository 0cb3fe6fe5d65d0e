//! A prefix that requests share is computed once.

use lockstep_tests::client::greedy;
use lockstep_tests::cluster::Launch;
use lockstep_tests::fixture::Fixture;
use lockstep_tests::weights::prompt;

/// A whole number of KV pages.
const SHARED: usize = 256;

/// The cached tokens of six requests that arrive together and share a prefix, in rising order.
fn cached_tokens(flags: &str) -> Vec<usize> {
    let model = Fixture::named("llama3").write();
    let requests = ["a", "b", "c", "d", "e", "f"]
        .map(|question| greedy(&[prompt("system", SHARED), prompt(question, 9)].concat(), 4));
    let replies = Launch::new(model.path()).serve(flags).generate_together(&requests);
    let mut cached: Vec<_> = replies.iter().map(|reply| reply.meta_info.cached_tokens).collect();
    cached.sort();
    cached
}

#[test]
fn requests_that_arrive_together_share_their_prefix() {
    for flags in ["--chunked-prefill-size 4096", "--chunked-prefill-size 100"] {
        assert_eq!(cached_tokens(flags), [0, SHARED, SHARED, SHARED, SHARED, SHARED], "{flags}");
    }
}

#[test]
fn the_cache_can_be_disabled() {
    assert_eq!(cached_tokens("--disable-radix-cache"), [0; 6]);
}
