//! SIGTERM lets running requests finish, within a bound, and leaves no process behind.

use lockstep_tests::cluster::{Cluster, Launch};
use lockstep_tests::fixture::Fixture;
use lockstep_tests::process::{Process, signal, wait_to_end};
use lockstep_tests::transcript::{FLAGS, MODEL, Transcript, begin};
use rustix::process::Signal;

use crate::recovery::Scene;

/// Signals every process at once, workers first.
fn assert_drains(cluster: &mut Cluster, expected: &Transcript) {
    let ranks: Vec<_> = cluster.processes.iter().flat_map(Process::children).collect();
    let events = begin(cluster);
    // Holds the call up while the test looks at the drain.
    signal(ranks[0], Signal::STOP);
    cluster.processes.iter().rev().for_each(|process| process.signal_group(Signal::TERM));
    cluster.processes[0].wait_to_log("stopping once 3 requests have finished");
    assert_eq!(cluster.send("/generate", r#"{"text": "a"}"#).0, 503);
    assert_eq!((cluster.status("/health"), cluster.status("/live")), (Some(503), Some(200)));
    signal(ranks[0], Signal::CONT);
    expected.assert_matches(events);
    assert!(cluster.processes.iter_mut().all(|process| process.wait().success()));
    assert!(!cluster.processes[0].output().contains("recovering"));
    wait_to_end(&ranks);
}

#[test]
fn a_router_drains_and_takes_its_ranks_along() {
    let model = Fixture::named(MODEL).write();
    let mut server = Launch::new(model.path()).serve(FLAGS);
    let expected = Transcript::of(begin(&server));
    assert_drains(&mut server, &expected);
}

#[test]
fn workers_that_are_signalled_with_the_router_see_its_drain_out() {
    let mut scene = Scene::new("");
    assert_drains(&mut scene.cluster, &scene.expected);
}

#[test]
fn a_worker_that_is_signalled_alone_leaves() {
    let mut scene = Scene::new("");
    let rank = scene.rank(1);
    scene.worker(1).signal_group(Signal::TERM);
    assert!(scene.worker(1).wait().success());
    wait_to_end(&[rank]);
    scene.wait_for_health(503);
}

#[test]
fn a_drain_that_cannot_finish_ends_at_its_timeout() {
    let mut scene = Scene::new("--drain-timeout 0.2");
    let events = begin(&scene.cluster);
    scene.worker(1).kill();
    scene.router().signal_group(Signal::TERM);
    assert_eq!(events.last().unwrap()["error"]["message"], "the server is shutting down");
    assert!(scene.router().wait().success());
}

#[test]
fn a_second_signal_ends_the_drain() {
    let mut scene = Scene::new("--drain-timeout 100000");
    let _events = begin(&scene.cluster);
    scene.worker(1).kill();
    scene.router().signal_group(Signal::TERM);
    scene.router().wait_to_log("stopping once");
    scene.router().signal_group(Signal::INT);
    scene.cluster.processes.remove(0).assert_refuses("second signal");
}
