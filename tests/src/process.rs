//! Child processes that end with the test, and show their output if it fails.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::{
    Pid, Signal, kill_process, kill_process_group, set_parent_process_death_signal,
};
use sysinfo::{ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, System};
use tempfile::NamedTempFile;

use crate::cluster::on_gpu;

/// Far more than any wait should take, even on a loaded machine. Only a hang runs into it. A GPU
/// has kernels to compile, and may be simulated.
pub static PATIENCE: LazyLock<Duration> =
    LazyLock::new(|| Duration::from_secs(if on_gpu() { 300 } else { 60 }));

/// Polls until there is a value, and fails the test if none comes.
pub fn wait_for<T>(what: &str, poll: impl FnMut() -> Option<T>) -> T {
    wait_within(*PATIENCE, what, poll)
}

pub fn wait_within<T>(limit: Duration, what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(start.elapsed() < limit, "gave up waiting for {what} after {limit:?}");
        thread::sleep(Duration::from_millis(20));
    }
}

pub struct Process {
    child: Child,
    command: String,
    log: NamedTempFile,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let output = || log.as_file().try_clone().unwrap();
        command.stdin(Stdio::null()).stdout(output()).stderr(output()).process_group(0);
        // SAFETY: between fork and exec, the closure makes one system call and allocates nothing.
        unsafe {
            // An interrupted test runs no destructors.
            command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?));
        }
        let child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        Self { child, command: format!("{command:?}"), log }
    }

    /// Standard output and standard error so far.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log.path()).unwrap()).into_owned()
    }

    pub fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    pub fn wait(&mut self) -> ExitStatus {
        wait_for("a process to exit", || self.status())
    }

    pub fn wait_to_log(&self, text: &str) {
        wait_for(&format!("{text:?} in the log"), || self.output().contains(text).then_some(()));
    }

    /// Signals this process and its ranks, as a terminal or a service manager does.
    pub fn signal_group(&self, signal: Signal) {
        kill_process_group(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Kills this process only, which leaves its children to notice.
    pub fn kill(&mut self) {
        self.child.kill().unwrap();
    }

    pub fn children(&self) -> Vec<sysinfo::Pid> {
        let parent = Some(sysinfo::Pid::from_u32(self.child.id()));
        let system = snapshot(ProcessesToUpdate::All);
        let children = system.processes().values().filter(|process| process.parent() == parent);
        children.map(sysinfo::Process::pid).collect()
    }

    /// Asserts that the process gives up, and that its last line is the one error and names `cause`.
    pub fn assert_refuses(mut self, cause: &str) {
        let status = self.wait();
        assert!(matches!(status.code(), Some(1..)), "expected a failure, got {status}");
        let output = self.output();
        assert!(!output.contains("panicked"), "expected an error, got a panic");
        let mut from_error = output.lines().skip_while(|line| !line.starts_with("error: "));
        let error = from_error.next().expect("no line starts with `error: `");
        assert!(error.contains(cause), "{error:?} does not name {cause:?}");
        assert_eq!(from_error.next(), None, "the error is more than one line");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // This fails only if the whole group has already gone.
        kill_process_group(Pid::from_child(&self.child), Signal::KILL).ok();
        self.child.wait().ok();
        if thread::panicking() {
            eprintln!("--- {}\n{}", self.command, self.output());
        }
    }
}

/// Signals one of [`Process::children`].
pub fn signal(pid: sysinfo::Pid, signal: Signal) {
    kill_process(Pid::from_raw(pid.as_u32() as i32).unwrap(), signal).unwrap();
}

pub fn wait_to_end(processes: &[sysinfo::Pid]) {
    wait_for("processes to end", || (!processes.iter().any(|&pid| is_running(pid))).then_some(()));
}

/// An orphan that has exited stays a zombie where init does not reap, as in many containers.
fn is_running(pid: sysinfo::Pid) -> bool {
    let system = snapshot(ProcessesToUpdate::Some(&[pid]));
    system.process(pid).is_some_and(|process| process.status() != ProcessStatus::Zombie)
}

fn snapshot(processes: ProcessesToUpdate) -> System {
    let mut system = System::new();
    let details = ProcessRefreshKind::nothing().without_tasks();
    system.refresh_processes_specifics(processes, true, details);
    system
}
