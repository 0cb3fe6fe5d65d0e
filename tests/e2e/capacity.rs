//! How many tokens fit, as `router plan` works it out and as a server shows it.

use lockstep_tests::client::greedy;
use lockstep_tests::cluster::Launch;
use lockstep_tests::fixture::{self, Fixture};
use lockstep_tests::process::Process;
use lockstep_tests::weights::prompt;

/// Plans the published DeepSeek-V3.
fn plan(flags: &str) -> Process {
    let launch = Launch::new(fixture::path("../models/deepseek-v3"));
    Process::spawn(launch.command("router").arg("plan").args(launch.router(flags).get_args()))
}

fn planned_tokens(flags: &str) -> f64 {
    let mut plan = plan(flags);
    assert!(plan.wait().success());
    let output = plan.output();
    let summary = output.lines().find_map(|line| line.split_once(" tokens fit"));
    summary.expect("no line says how many tokens fit").0.parse().unwrap()
}

#[test]
fn a_plan_grows_with_attention_groups_and_an_fp8_cache() {
    let [plain, fp8, two, four] = [
        "",
        "--kv-cache-dtype fp8_e4m3",
        "--enable-dp-attention --dp-size 2",
        "--enable-dp-attention --dp-size 4",
    ]
    .map(|flags| planned_tokens(&format!("--tp 16 {flags}")));
    assert!((1.9..2.1).contains(&(fp8 / plain)), "{plain} tokens became {fp8}");
    // Each group has its own copy of attention's weights, which takes some room from its pool.
    assert!(two > 1.8 * plain && four > 1.8 * two, "{plain}, {two} and {four} tokens");
}

#[test]
fn a_plan_that_cannot_fit_names_one_that_would() {
    plan("--tp 8 --gpu-memory 80GiB").assert_refuses("--tp 16 would fit");
    assert!(planned_tokens("--tp 8 --gpu-memory 140GiB") > 163_840.0);
}

#[test]
fn a_server_that_cannot_fit_loads_nothing() {
    let mut fixture = Fixture::named("deepseek-v3");
    // About 10 TB.
    for (field, size) in
        [("hidden_size", 32_768), ("moe_intermediate_size", 65_536), ("num_hidden_layers", 70)]
    {
        fixture.config[field] = size.into();
    }
    let model = fixture.write_description();
    let mut router = Launch::new(model.path()).router("--load-format dummy");
    Process::spawn(&mut router).assert_refuses("does not fit at --tp 1");
}

mod cpu {
    use super::*;

    #[test]
    fn attention_groups_hold_requests_that_one_pool_would_retract() {
        let model = Fixture::named("deepseek-v3").write();
        let requests = ["a", "b"].map(|name| greedy(&prompt(name, 10), 30));
        let retractions = |groups: usize| {
            let pool = "--max-total-tokens 48 --schedule-conservativeness 0";
            let flags = format!("--tp 2 --enable-dp-attention --dp-size {groups} {pool}");
            let replies = Launch::on_cpu(model.path()).serve(&flags).generate_together(&requests);
            replies.iter().map(|reply| reply.meta_info.num_retractions).sum::<usize>()
        };
        assert_ne!(retractions(1), 0);
        assert_eq!(retractions(2), 0);
    }

    #[test]
    fn an_fp8_cache_doubles_the_default_pool() {
        let model = Fixture::named("deepseek-v3").write();
        let [plain, fp8] = ["auto", "fp8_e4m3"].map(|cache| {
            let server = Launch::on_cpu(model.path()).serve(&format!("--kv-cache-dtype {cache}"));
            server.processes[0].wait_to_log("KV for ");
            let log = server.processes[0].output();
            let pool = log.split_once("KV for ").unwrap().1.split_whitespace().next();
            pool.unwrap().parse::<f64>().unwrap()
        });
        assert!((1.9..2.1).contains(&(fp8 / plain)), "{plain} tokens became {fp8}");
    }
}
