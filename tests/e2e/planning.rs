//! What is worked out for a GPU without one, against what a GPU then does.

use std::collections::BTreeSet;
use std::env;
use std::path::Path;

use lockstep_tests::client::greedy;
use lockstep_tests::cluster::{Launch, on_gpu};
use lockstep_tests::fixture::Fixture;
use lockstep_tests::process::Process;
use lockstep_tests::weights::prompt;
use tempfile::TempDir;

/// Runs one of the router's commands where no GPU is visible, and returns what it printed.
fn run_without_gpu(launch: &Launch, command: &str, flags: &str) -> String {
    let mut router = launch.command("router");
    router.arg(command).args(launch.router(flags).get_args()).env("CUDA_VISIBLE_DEVICES", "");
    let mut process = Process::spawn(&mut router);
    assert!(process.wait().success());
    process.output()
}

/// The commands are told the GPU's size and kind, and only the simulator's are known here.
fn is_simulated() -> bool {
    on_gpu() && env::var_os("GPUSIM").is_some()
}

const LAYOUTS: [(&str, &str); 4] = [
    ("llama3", ""),
    ("qwen3-fp8", "--kv-cache-dtype fp8_e4m3"),
    ("qwen3-moe", "--tp 2"),
    ("deepseek-v3-fp8", "--tp 2 --enable-dp-attention --dp-size 2"),
];

#[test]
fn the_pool_is_at_least_what_was_planned_and_not_much_more() {
    for (name, flags) in LAYOUTS.iter().filter(|_| is_simulated()) {
        // The pool then bounds the context.
        let mut fixture = Fixture::named(name);
        fixture.config["max_position_embeddings"] = 8_000_000.into();
        let (model, flags) = (fixture.write(), format!("{flags} --max-running-requests 4"));
        let launch = Launch::new(model.path()).env("GPUSIM_MEMORY_MIB", "1024");
        let plan = run_without_gpu(&launch, "plan", &format!("{flags} --gpu-memory 1GiB"));
        let planned = plan.trim_end().trim_end_matches('.').rsplit(' ').next().unwrap();
        let planned: f64 = planned.parse().unwrap();
        let pool = launch.serve(&flags).get("/v1/models")["data"][0]["max_model_len"].as_f64();
        let pool = pool.unwrap();
        assert!(pool < 8e6 && (1.0..1.1).contains(&(pool / planned)), "{name}: {pool}\n{plan}");
    }
}

/// The cache's other entries are the verdicts of checks, which take a GPU.
fn machine_code(cache: &Path) -> BTreeSet<String> {
    let entries = cache.join("lockstep/kernels").read_dir().unwrap().map(Result::unwrap);
    let modules = entries.filter(|entry| entry.metadata().unwrap().len() > 100);
    modules.map(|entry| entry.file_name().into_string().unwrap()).collect()
}

#[test]
fn a_server_compiles_nothing_after_compile_kernels() {
    for (name, flags) in LAYOUTS.iter().filter(|_| is_simulated()) {
        let (model, cache) = (Fixture::named(name).write(), TempDir::new().unwrap());
        let launch =
            Launch::new(model.path()).env("XDG_CACHE_HOME", cache.path().to_str().unwrap());
        let report = run_without_gpu(&launch, "compile-kernels", flags);
        let ahead = machine_code(cache.path());
        assert!(report.contains(&format!("all {} modules", ahead.len())), "{report}");
        launch.serve(flags).generate(&greedy(&prompt("lone", 20), 2));
        assert_eq!(machine_code(cache.path()), ahead, "{name}");
    }
}
