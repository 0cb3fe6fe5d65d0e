//! The binaries under test, which are never older than their sources.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use crate::process::{Process, wait_within};

const BUILD_TIME: Duration = Duration::from_secs(3600);

static FOLDER: LazyLock<PathBuf> =
    LazyLock::new(|| env::var_os("E2E_BINARIES").map_or_else(build, PathBuf::from));

/// A command for one of the binaries that the caller's own `LOCKSTEP_*` settings do not reach.
pub fn command(name: &str) -> Command {
    command_without(&FOLDER.join(name), &["LOCKSTEP_"])
}

/// Cargo builds a package's binaries only for that package's own tests, so ask it for the others.
fn build() -> PathBuf {
    let test = env::current_exe().unwrap();
    let folder = test.ancestors().nth(2).expect("tests run from TARGET/PROFILE/deps");
    let profile = folder.file_name().filter(|&name| name != "debug").unwrap_or("dev".as_ref());

    // Some build scripts run again if they see the variables that describe this package.
    let mut cargo = command_without(env!("CARGO").as_ref(), &["CARGO_PKG_", "CARGO_MANIFEST_"]);
    cargo.current_dir(env!("CARGO_MANIFEST_DIR"));
    // Naming a test selects the features that `cargo test` has already built dependencies with.
    cargo.args(["build", "--workspace", "--bins", "--test", "e2e"]);
    cargo.arg("--profile").arg(profile).arg("--target-dir").arg(folder.parent().unwrap());
    let mut cargo = Process::spawn(&mut cargo);
    let status = wait_within(BUILD_TIME, "the build", || cargo.status());
    assert!(status.success(), "the binaries do not build");
    folder.to_owned()
}

fn command_without(program: &Path, variable_prefixes: &[&str]) -> Command {
    let mut command = Command::new(program);
    for (name, _) in env::vars_os() {
        if variable_prefixes.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command
}
