//! The ways in which a cluster of several nodes comes together, and how its ranks end.

use std::fs;
use std::net::TcpListener;

use lockstep_proto::cluster::cluster_client::ClusterClient;
use lockstep_proto::cluster::{NodeHello, Version};
use lockstep_tests::cluster::{Launch, as_node};
use lockstep_tests::damage::overwrite_embedding;
use lockstep_tests::fixture::Fixture;
use lockstep_tests::process::{Process, wait_for, wait_to_end};

const TOKEN: &str = "LOCKSTEP_CLUSTER_TOKEN";

#[test]
fn workers_may_start_before_the_router() {
    let fixture = Fixture::named("llama3");
    let model = fixture.write();
    let launch = Launch::new(model.path());

    // Hanging up on each worker proves that it has tried, and failed, before the router exists.
    let door = TcpListener::bind(&launch.rendezvous).unwrap();
    door.set_nonblocking(true).unwrap();
    let mut processes = Vec::new();
    for node in [1, 0] {
        processes.push(Process::spawn(&mut launch.worker(node)));
        wait_for("a worker to call", || door.accept().ok());
    }
    drop(door);
    processes.push(Process::spawn(&mut launch.router_of(2, "--tp 2")));
    fixture.assert_parity(&launch.ready(processes));
}

#[test]
fn the_same_command_works_on_every_node() {
    let fixture = Fixture::named("qwen3");
    let model = fixture.write();
    let launch = Launch::new(model.path());
    let commands = [0, 1].map(|node| as_node(launch.router_of(2, "--tp 2"), node));
    fixture.assert_parity(&launch.start(commands));
}

#[test]
fn a_node_whose_flags_differ_is_refused() {
    let model = Fixture::named("qwen3").write();
    let launch = Launch::new(model.path());
    let node = |flags, node| Process::spawn(&mut as_node(launch.router_of(2, flags), node));
    let _first = node("--tp 2 --context-length 100", 0);
    node("--tp 2 --context-length 200", 1).assert_refuses("context-length");
}

#[test]
fn nodes_have_their_own_addresses_and_copies() {
    let fixture = Fixture::named("llama-yarn");
    let (description, copies) = (fixture.write_description(), [fixture.write(), fixture.write()]);
    let launch = Launch::new(description.path()).env(TOKEN, "a shared secret");
    let worker = |node: usize, address| {
        let mut command = launch.worker(node);
        command.args(["--advertise-addr", address, "--model-path"]).arg(copies[node].path());
        command
    };
    let commands = [launch.router_of(2, "--tp 2"), worker(0, "127.0.0.2"), worker(1, "127.0.0.3")];
    fixture.assert_parity(&launch.start(commands));
}

#[test]
fn an_unfinished_download_on_the_routers_machine_does_not_stop_it() {
    let (fixture, cache) = (Fixture::named("llama3"), tempfile::tempdir().unwrap());
    let (whole, partial) = (fixture.write(), fixture.write());
    fs::remove_file(partial.path().join("model-00002-of-00003.safetensors")).unwrap();
    let (repository, commit) = (cache.path().join("models--some--model"), "0".repeat(40));
    for folder in ["refs", "snapshots"] {
        fs::create_dir_all(repository.join(folder)).unwrap();
    }
    fs::write(repository.join("refs/main"), &commit).unwrap();
    fs::rename(partial.path(), repository.join("snapshots").join(commit)).unwrap();

    let launch = Launch::new("some/model").env("HF_HUB_OFFLINE", "1");
    let launch = launch.env("HF_HUB_CACHE", cache.path().to_str().unwrap());
    let mut worker = launch.worker(0);
    worker.arg("--model-path").arg(whole.path());
    fixture.assert_parity(&launch.start([launch.router_of(1, ""), worker]));
}

#[test]
fn a_copy_of_another_model_is_refused_and_the_router_waits_for_a_right_one() {
    let fixture = Fixture::named("qwen2");
    let (model, other_weights) = (fixture.write(), fixture.write());
    overwrite_embedding(other_weights.path(), 7, 0.5);
    let mut other_config = Fixture::named("qwen2");
    other_config.config["rope_theta"] = 10_000.into();
    let launch = Launch::new(model.path());
    let router = Process::spawn(&mut launch.router_of(1, ""));
    for (copy, cause) in [(other_config.write(), "config.json"), (other_weights, "other weights")] {
        Process::spawn(launch.worker(0).arg("--model-path").arg(copy.path())).assert_refuses(cause);
        router.wait_to_log(cause);
    }
    fixture.assert_parity(&launch.ready(vec![router, Process::spawn(&mut launch.worker(0))]));
}

#[tokio::test]
async fn a_worker_of_another_version_is_refused() {
    let model = Fixture::named("qwen2").write();
    let launch = Launch::on_cpu(model.path());
    let router = Process::spawn(&mut launch.router_of(1, ""));
    router.wait_to_log("waiting for workers");
    let mut client = ClusterClient::connect(format!("http://{}", launch.rendezvous)).await.unwrap();
    let version = || "0.0.0-other".to_owned();
    for refusal in [
        client.describe(Version { version: version() }).await.unwrap_err(),
        client.enroll(NodeHello { version: version(), ..Default::default() }).await.unwrap_err(),
    ] {
        for named in ["0.0.0-other", env!("CARGO_PKG_VERSION")] {
            assert!(refusal.message().contains(named), "{refusal}");
        }
    }
}

#[test]
fn hosts_may_be_names_or_ipv6_addresses() {
    let fixture = Fixture::named("llama3");
    let model = fixture.write();
    let has_ipv6 = TcpListener::bind("[::1]:0").is_ok();
    for host in ["localhost"].into_iter().chain(has_ipv6.then_some("[::1]")) {
        let mut launch = Launch::on_cpu(model.path());
        (launch.host, launch.rendezvous) = (host, launch.rendezvous.replace("127.0.0.1", host));
        let flags = format!("--tp 2 --host {}", host.trim_matches(['[', ']']));
        fixture.assert_parity(&launch.serve_nodes(2, &flags));
    }
}

#[test]
fn a_worker_without_the_token_is_refused_and_harms_nothing() {
    let fixture = Fixture::named("llama3");
    let model = fixture.write();
    let launch = Launch::new(model.path()).env(TOKEN, "right");
    let router = Process::spawn(&mut launch.router_of(1, ""));
    Process::spawn(launch.worker(0).env(TOKEN, "wrong")).assert_refuses(TOKEN);
    Process::spawn(launch.worker(0).env_remove(TOKEN)).assert_refuses(TOKEN);
    fixture.assert_parity(&launch.ready(vec![router, Process::spawn(&mut launch.worker(0))]));
}

#[test]
fn an_address_beyond_loopback_needs_the_token() {
    let model = Fixture::named("llama3").write();
    let mut launch = Launch::new(model.path());
    launch.rendezvous = launch.rendezvous.replace("127.0.0.1", "0.0.0.0");
    Process::spawn(&mut launch.router_of(2, "--tp 2")).assert_refuses(TOKEN);
}

/// Kills one process outright, and waits for the two ranks that `ranks` lists to end.
fn assert_ranks_end_with(victim: &mut Process, ranks: &[sysinfo::Pid]) {
    assert_eq!(ranks.len(), 2);
    victim.kill();
    wait_to_end(ranks);
}

#[test]
fn no_rank_outlives_its_supervisor() {
    let model = Fixture::named("llama3").write();
    let local = Launch::new(model.path()).serve("--tp 2");
    let with_worker = Launch::new(model.path()).serve_nodes(1, "--tp 2");
    for mut cluster in [local, with_worker] {
        let supervisor = cluster.processes.last_mut().unwrap();
        let ranks = supervisor.children();
        assert_ranks_end_with(supervisor, &ranks);
    }
}

#[test]
fn no_rank_outlives_a_router_on_another_node() {
    let model = Fixture::named("llama3").write();
    let mut cluster = Launch::new(model.path()).serve_nodes(2, "--tp 2");
    let ranks: Vec<_> = cluster.processes.iter().flat_map(Process::children).collect();
    assert_ranks_end_with(&mut cluster.processes[0], &ranks);
}
