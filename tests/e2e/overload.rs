//! Clients that are too many, that leave, or that stop reading cost the others nothing.

use std::os::unix::process::CommandExt;

use lockstep_tests::client::{greedy, status_of};
use lockstep_tests::cluster::Launch;
use lockstep_tests::fixture::Fixture;
use lockstep_tests::process::{Process, wait_for};
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use serde_json::json;

const TWO_PLACES: &str = "--max-running-requests 1 --max-queued-requests 1";

#[test]
fn a_full_queue_refuses_and_those_who_leave_are_forgotten() {
    let model = Fixture::named("llama3").write();
    for stream in [true, false] {
        let flags = format!("{TWO_PLACES} --drain-timeout 100000");
        let mut server = Launch::on_cpu(model.path()).serve_nodes(1, &flags);
        // With no ranks, a request can end only by leaving.
        server.processes[1].kill();
        server.processes[0].wait_to_log("recovering");
        let request = json!({"prompt": "a", "stream": stream});
        let calls = [(); 3].map(|()| server.connect("/v1/completions", "", &request));
        calls.iter().for_each(|call| call.set_nonblocking(true).unwrap());
        let answered = || calls.iter().find(|call| call.peek(&mut [0]).is_ok());
        assert_eq!(status_of(wait_for("a refusal", answered)), 503);

        let router = &mut server.processes[0];
        router.signal_group(Signal::TERM);
        router.wait_to_log("stopping once");
        assert_eq!(router.status(), None);
        drop(calls);
        assert!(router.wait().success());
    }
}

#[test]
fn a_client_that_stops_reading_keeps_no_place() {
    let model = Fixture::named("llama3").write();
    let server = Launch::on_cpu(model.path()).serve(TWO_PLACES);
    // Each event repeats all the logprobs so far, which soon fills every buffer on the way.
    let mut request = greedy(&[5], 1000);
    (request["stream"], request["top_logprobs_num"]) = (true.into(), 32.into());
    request["sampling_params"]["n"] = 2.into();
    let stalled = server.connect("/generate", "", &request);
    assert_eq!(status_of(&stalled), 200);
    let pair = json!({"prompt": "a", "n": 2}).to_string();
    wait_for("both places", || (server.send("/v1/completions", &pair).0 == 200).then_some(()));
}

#[test]
fn connections_may_outnumber_the_soft_limit_on_files() {
    let model = Fixture::named("llama3").write();
    let launch = Launch::on_cpu(model.path());
    let (mut router, limit) = (launch.router(""), getrlimit(Resource::Nofile));
    // SAFETY: between fork and exec, the closure makes one system call and allocates nothing.
    unsafe {
        router.pre_exec(move || {
            Ok(setrlimit(Resource::Nofile, Rlimit { current: Some(64), ..limit })?)
        });
    }
    let server = launch.start([router]);
    let call = |_| server.connect("/v1/completions", "", &json!({"prompt": "a", "max_tokens": 1}));
    let connections: Vec<_> = (0..300).map(call).collect();
    assert!(connections.iter().all(|connection| status_of(connection) == 200));
}

#[test]
fn a_short_soak_loses_nothing() {
    let model = Fixture::named("llama3").write();
    let mut soak = Launch::on_cpu(model.path()).command("lockstep-bench");
    // So short a run says nothing of time or memory, so neither is looked at here.
    let flags = "soak --streams 50 --output-tokens 16 --duration 4 --kill-every 2 --model-path";
    soak.args(flags.split(' ')).arg(model.path()).args(["--", "--device", "cpu"]);
    let mut soak = Process::spawn(&mut soak);
    soak.wait();
    let report = soak.output();
    let streams = report.lines().find(|line| line.starts_with("streams: ")).unwrap();
    assert!(streams.ends_with(" 0 lost, 0 wrong") && !streams.contains(": 0 finished"));
    assert!(report.contains("with 2 workers killed"));
}
