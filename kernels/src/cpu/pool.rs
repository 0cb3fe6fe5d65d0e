//! Threads that share out the tasks of one operation at a time.
//!
//! A decode step is hundreds of operations of tens of microseconds each, so helpers watch for the
//! next one instead of sleeping. But the router and its clients may live on the same cores. So a
//! waiting thread yields, soon sleeps, and is never waited for unless it holds a task.

use std::cell::UnsafeCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;

/// How long a thread polls before it sleeps: a few times the cost of being woken.
pub const PATIENCE: Duration = Duration::from_micros(200);

// The state is a job's number, whether helpers may still enter it, and how many are inside.
const NEXT_JOB: u64 = 1 << 32;
const OPEN: u64 = 1 << 31;
const INSIDE: u64 = OPEN - 1;

type Task<'a> = dyn Fn(usize) + Sync + 'a;

pub struct Pool {
    board: Arc<Board>,
    helpers: Vec<JoinHandle<()>>,
}

struct Board {
    state: AtomicU64,
    task: UnsafeCell<&'static Task<'static>>,
    queues: Vec<Queue>,
    closing: AtomicBool,
}

// SAFETY: `task` is written only while no helper is inside a job, and read only from inside one.
unsafe impl Sync for Board {}

/// Each thread starts on consecutive tasks, which read consecutive memory.
#[derive(Default)]
#[repr(align(128))]
struct Queue {
    next: AtomicUsize,
    end: AtomicUsize,
}

impl Pool {
    pub fn new(threads: usize) -> Result<Self> {
        let board = Arc::new(Board {
            state: AtomicU64::new(0),
            task: UnsafeCell::new(&|_| ()),
            queues: (0..threads).map(|_| Queue::default()).collect(),
            closing: AtomicBool::new(false),
        });
        let spawn = |index| {
            let board = board.clone();
            thread::Builder::new().name(format!("compute-{index}")).spawn(move || board.help(index))
        };
        Ok(Self { helpers: (1..threads).map(spawn).collect::<Result<_, _>>()?, board })
    }

    pub fn threads(&self) -> usize {
        self.board.queues.len()
    }

    /// Calls `task` with every index below `count`, and returns when all calls have.
    pub fn run(&mut self, count: usize, task: impl Fn(usize) + Sync) {
        if count <= 1 || self.helpers.is_empty() {
            return (0..count).for_each(task);
        }
        let board = &*self.board;
        for (index, queue) in board.queues.iter().enumerate() {
            queue.next.store(count * index / self.threads(), Relaxed);
            queue.end.store(count * (index + 1) / self.threads(), Relaxed);
        }
        // SAFETY: the last job is closed and empty, so nobody reads the cell. This one will be too
        // before `task` goes away, since a panic in `work` aborts.
        unsafe { *board.task.get() = std::mem::transmute::<&Task, &'static Task>(&task) };
        board.state.fetch_add(NEXT_JOB | OPEN, Release);
        self.helpers.iter().for_each(|helper| helper.thread().unpark());
        board.work(0, &task);
        board.state.fetch_and(!OPEN, Relaxed);
        while !poll(|| board.state.load(Acquire) & INSIDE == 0) {
            // A helper lost its core in the middle of a task. Going idle lets it have this one.
            thread::sleep(Duration::from_micros(20));
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.board.closing.store(true, Release);
        for helper in self.helpers.drain(..) {
            helper.thread().unpark();
            helper.join().expect("a helper that panics aborts");
        }
    }
}

impl Board {
    fn help(&self, index: usize) {
        let mut last_job = 0;
        while !self.closing.load(Acquire) {
            if !poll(|| self.state.load(Relaxed) / NEXT_JOB != last_job) {
                thread::park();
                continue;
            }
            let enter = |state| (state & OPEN != 0).then_some(state + 1);
            let entry = self.state.fetch_update(AcqRel, Relaxed, enter);
            last_job = entry.unwrap_or_else(|closed| closed) / NEXT_JOB;
            if entry.is_ok() {
                // SAFETY: this thread is inside the job, so the task stays as it is.
                self.work(index, unsafe { *self.task.get() });
                self.state.fetch_sub(1, Release);
            }
        }
    }

    /// Empties a thread's own queue, then the others'.
    fn work(&self, own: usize, task: &Task) {
        let (earlier, from_own) = self.queues.split_at(own);
        let drain = std::panic::AssertUnwindSafe(|| {
            for queue in from_own.iter().chain(earlier) {
                let end = queue.end.load(Relaxed);
                let take = |next| (next < end).then_some(next + 1);
                while let Ok(index) = queue.next.fetch_update(Relaxed, Relaxed, take) {
                    task(index);
                }
            }
        });
        // Unwinding would free what other threads are still working on.
        if std::panic::catch_unwind(drain).is_err() {
            std::process::abort();
        }
    }
}

/// Polls until `ready`, or returns false once it is time to sleep.
fn poll(mut ready: impl FnMut() -> bool) -> bool {
    let mut since = None;
    loop {
        for _ in 0..64 {
            if ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        if since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
            return false;
        }
        thread::yield_now();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_before_run_returns() {
        let mut pool = Pool::new(5).unwrap();
        for job in 0..3000 {
            let runs: Vec<_> = (0..job % 23).map(|_| AtomicUsize::new(0)).collect();
            pool.run(runs.len(), |index| _ = runs[index].fetch_add(1, Relaxed));
            assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
            if job % 500 == 0 {
                thread::sleep(PATIENCE * 3);
            }
        }
    }
}
