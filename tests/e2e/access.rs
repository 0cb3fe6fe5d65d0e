//! The API key, TLS on the cluster link, and what stays out of the logs.

use std::fs;
use std::path::Path;

use lockstep_tests::client::status_of;
use lockstep_tests::cluster::{Launch, as_node};
use lockstep_tests::fixture::Fixture;
use lockstep_tests::process::{Process, signal};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustix::process::Signal;
use serde_json::json;

#[test]
fn no_key_token_or_prompt_is_ever_shown() {
    let model = Fixture::named("llama3").write();
    let launch = Launch::on_cpu(model.path())
        .env("LOCKSTEP_API_KEY", "hush-key")
        .env("LOCKSTEP_CLUSTER_TOKEN", "hush-token");
    let mut server = launch.serve_nodes(1, "--log-level debug");
    let status = |headers, tokens: i32| {
        let request = json!({"prompt": "hush-prompt", "max_tokens": tokens});
        status_of(&server.connect("/v1/completions", headers, &request))
    };
    let (right, wrong) = ("Authorization: Bearer hush-key\r\n", "Authorization: Bearer hush\r\n");
    assert_eq!([status("", 1), status(wrong, 1), status(right, -1)], [401, 401, 400]);
    signal(server.processes[1].children()[0], Signal::KILL);
    assert_eq!(status(right, 1), 200);

    for mut command in [launch.router("--help"), launch.router("--tp 0"), launch.router("-x")] {
        let mut process = Process::spawn(&mut command);
        process.wait();
        server.processes.push(process);
    }
    assert!(server.processes.iter().all(|process| !process.output().contains("hush")));
}

/// Writes a new authority's certificate, and one that it signs for `host`. Returns the router's
/// flags and the workers'.
fn certify(folder: &Path, host: &str) -> (String, [String; 2]) {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let (key, subject) = (KeyPair::generate().unwrap(), CertificateParams::new([host.into()]));
    let certificate = subject.unwrap().signed_by(&key, &authority).unwrap();
    let flag = |name: &str, pem: String| {
        let path = folder.join(format!("{host}-{name}.pem"));
        fs::write(&path, pem).unwrap();
        [format!("--cluster-tls-{name}"), path.display().to_string()]
    };
    let own = [flag("cert", certificate.pem()), flag("key", key.serialize_pem())];
    (own.concat().join(" "), flag("ca", authority.pem()))
}

#[test]
fn the_cluster_link_can_use_tls() {
    let fixture = Fixture::named("llama3");
    let model = fixture.write();
    let mut launch = Launch::on_cpu(model.path());
    launch.rendezvous = launch.rendezvous.replace("127.0.0.1", "localhost");
    let (identity, trust) = certify(model.path(), "localhost");
    let mut router = as_node(launch.router_of(2, &format!("--tp 2 {identity}")), 0);
    let router = Process::spawn(router.args(&trust));

    let (_, other_trust) = certify(model.path(), "elsewhere");
    Process::spawn(launch.worker(1).args(other_trust)).assert_refuses("certificate");
    Process::spawn(&mut launch.worker(1)).wait_to_log("--cluster-tls-ca");
    let worker = Process::spawn(launch.worker(1).args(&trust));
    fixture.assert_parity(&launch.ready(vec![router, worker]));
}

#[test]
fn a_worker_that_wants_tls_refuses_a_router_without_it_or_of_another_name() {
    let model = Fixture::named("llama3").write();
    let (identity, trust) = certify(model.path(), "elsewhere");
    for flags in ["", &identity] {
        let launch = Launch::on_cpu(model.path());
        let _router = Process::spawn(&mut launch.router_of(1, flags));
        Process::spawn(launch.worker(0).args(&trust)).assert_refuses("cannot trust");
    }
}
