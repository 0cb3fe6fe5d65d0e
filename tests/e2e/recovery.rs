//! Whatever is lost in mid-stream, clients get the text that they would have had.

use std::{env, thread};

use lockstep_tests::client::greedy;
use lockstep_tests::cluster::{Cluster, Launch, on_gpu};
use lockstep_tests::fixture::Fixture;
use lockstep_tests::process::{Process, signal, wait_for, wait_to_end};
use lockstep_tests::transcript::{FLAGS, MODEL, Transcript, begin};
use rustix::process::Signal;
use tempfile::TempDir;

/// A router, two workers with a rank each, and what they say when nothing goes wrong.
pub struct Scene {
    pub cluster: Cluster,
    pub launch: Launch,
    pub expected: Transcript,
    _model: TempDir,
}

impl Scene {
    pub fn new(flags: &str) -> Self {
        let model = Fixture::named(MODEL).write();
        let launch = Launch::new(model.path());
        let cluster = launch.serve_nodes(2, &format!("{FLAGS} {flags}"));
        Self { expected: Transcript::of(begin(&cluster)), cluster, launch, _model: model }
    }

    pub fn router(&mut self) -> &mut Process {
        &mut self.cluster.processes[0]
    }

    pub fn worker(&mut self, node: usize) -> &mut Process {
        &mut self.cluster.processes[1 + node]
    }

    pub fn rank(&mut self, node: usize) -> sysinfo::Pid {
        self.worker(node).children()[0]
    }

    pub fn replace_worker(&mut self, node: usize) {
        *self.worker(node) = Process::spawn(&mut self.launch.worker(node));
    }

    pub fn wait_for_health(&self, status: u16) {
        wait_for("/health", || (self.cluster.status("/health") == Some(status)).then_some(()));
    }
}

fn assert_lost_in_mid_stream(router: &Process) {
    let log = router.output();
    let loss = log.lines().find(|line| line.contains("recovering")).expect("nothing was lost");
    assert!(loss.contains("at step") && loss.contains("(request "), "{loss}");
}

/// Signals one rank, and returns the router's log. The other rank must keep its weights.
fn lose_a_rank(node: usize, how: Signal, flags: &str) -> String {
    let mut scene = Scene::new(flags);
    let (victim, survivor) = (scene.rank(node), scene.rank(1 - node));
    let events = begin(&scene.cluster);
    signal(victim, how);
    scene.expected.assert_matches(events);
    assert_lost_in_mid_stream(scene.router());
    wait_to_end(&[victim]);
    assert_eq!(scene.rank(1 - node), survivor);
    assert!(scene.cluster.is_healthy());
    scene.router().output()
}

#[test]
fn a_rank_is_killed() {
    for node in [0, 1] {
        assert!(lose_a_rank(node, Signal::KILL, "").contains(&format!("rank {node} is gone")));
    }
}

#[test]
fn a_rank_is_stopped_and_misses_its_heartbeats() {
    let log = lose_a_rank(1, Signal::STOP, "");
    assert!(log.contains("rank 1 is gone") && !log.contains("watchdog"));
}

#[test]
fn a_rank_is_stopped_and_the_watchdog_is_first_to_notice() {
    // A simulated GPU's steps can take longer than this without any help.
    if !on_gpu() {
        let log = lose_a_rank(1, Signal::STOP, "--watchdog-timeout 2");
        assert!(log.contains("rank 1 did not finish step"));
    }
}

#[test]
fn the_routers_own_ranks_are_killed_again_and_again() {
    let model = Fixture::named(MODEL).write();
    let server = Launch::new(model.path()).serve(FLAGS);
    let expected = Transcript::of(begin(&server));
    for victims in [0..1, 1..2, 0..2] {
        let (ranks, events) = (server.processes[0].children(), begin(&server));
        ranks[victims].iter().for_each(|&rank| signal(rank, Signal::KILL));
        expected.assert_matches(events);
    }
    assert_lost_in_mid_stream(&server.processes[0]);
}

#[test]
fn a_node_is_killed_and_replaced_while_new_requests_wait() {
    let mut scene = Scene::new("");
    let (survivor, events) = (scene.rank(0), begin(&scene.cluster));
    scene.worker(1).kill();
    scene.wait_for_health(503);
    assert_eq!(scene.cluster.status("/live"), Some(200));
    thread::scope(|scope| {
        let newcomer = scope.spawn(|| scene.cluster.generate(&greedy(&[5], 3)).output_ids.len());
        let _replacement = Process::spawn(&mut scene.launch.worker(1));
        scene.expected.assert_matches(events);
        assert_eq!(newcomer.join().unwrap(), 3);
    });
    assert_lost_in_mid_stream(scene.router());
    assert_eq!(scene.rank(0), survivor);
}

#[test]
fn a_node_falls_silent_and_its_replacement_is_early() {
    let mut scene = Scene::new("");
    let events = begin(&scene.cluster);
    scene.worker(0).signal_group(Signal::STOP);
    let _replacement = Process::spawn(&mut scene.launch.worker(0));
    scene.expected.assert_matches(events);
    assert_lost_in_mid_stream(scene.router());

    // When it wakes, it finds its place taken.
    let silent = scene.cluster.processes.remove(1);
    silent.signal_group(Signal::CONT);
    silent.assert_refuses("node rank 0 is taken");
    assert!(scene.cluster.is_healthy());
}

#[test]
fn workers_serve_a_restarted_router() {
    let mut scene = Scene::new("");
    for how in [Signal::KILL, Signal::TERM] {
        scene.router().signal_group(how);
        scene.router().wait();
        *scene.router() = Process::spawn(&mut scene.launch.router_of(2, FLAGS));
        scene.wait_for_health(200);
        scene.expected.assert_matches(begin(&scene.cluster));
    }
}

#[test]
fn requests_wait_only_for_the_recovery_timeout_and_a_late_node_is_still_welcome() {
    let mut scene = Scene::new("--recovery-timeout 0.2");
    let events = begin(&scene.cluster);
    scene.worker(1).kill();
    let error = events.last().unwrap()["error"].take();
    assert!(error["code"] == 503 && error.to_string().contains("--recovery-timeout"), "{error}");
    assert_eq!(scene.cluster.send("/generate", r#"{"text": "a"}"#).0, 503);
    scene.replace_worker(1);
    scene.wait_for_health(200);
    scene.expected.assert_matches(begin(&scene.cluster));
}

/// Each process of the last node meets the fault at its 400th kernel, a dozen steps or so in.
fn assert_survives_kernels_that(fault: &str) {
    if !on_gpu() || env::var_os("GPUSIM").is_none() {
        return println!("SKIPPED: only the simulator can make a kernel fail");
    }
    let model = Fixture::named(MODEL).write();
    for nodes in [1, 2] {
        let flags = format!("{FLAGS} --tp {nodes} --watchdog-timeout 15");
        let expected = Transcript::of(begin(&Launch::new(model.path()).serve_nodes(nodes, &flags)));
        let launch = Launch::new(model.path());
        let mut commands = vec![launch.router_of(nodes, &flags)];
        commands.extend((0..nodes).map(|node| launch.worker(node)));
        commands[nodes].env("GPUSIM_FAULT", format!("{fault}@400"));
        let cluster = launch.start(commands);
        let ranks =
            || cluster.processes[1..].iter().flat_map(Process::children).collect::<Vec<_>>();
        let before = ranks();
        expected.assert_matches(begin(&cluster));
        assert_lost_in_mid_stream(&cluster.processes[0]);
        wait_to_end(&before[nodes - 1..]);
        assert_eq!(ranks()[..nodes - 1], before[..nodes - 1]);
    }
}

#[test]
fn a_kernel_hangs() {
    assert_survives_kernels_that("hang");
}

#[test]
fn a_kernel_faults() {
    assert_survives_kernels_that("illegal");
}
