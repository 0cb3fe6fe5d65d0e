//! Several GPUs against one CPU, and what becomes of a rank whose peers are lost.

use std::io::Write;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::Result;
use lockstep_common::sampling::Sampling;
use lockstep_kernels::cuda::{self, Cuda, Options};
use lockstep_kernels::twin::{self, Case, Choices, Groups, Products};
use lockstep_kernels::{
    Backend, Batch, Dtype, Elements, HostMatrix, Loader, Pending, Pick, Setup, Span, Stage,
};

use crate::OPTIONS;

const PATIENCE: Duration = Duration::from_secs(300);

/// One of the ranks of a test. They meet by leaving files in a folder.
struct Rank {
    rank: usize,
    ranks: usize,
    folder: PathBuf,
    meetings: usize,
}

/// Where the ranks run. Only processes of one node can open each other's memory.
#[derive(Clone, Copy, PartialEq)]
enum Apart {
    Processes,
    Nodes,
}

/// A rank is this same test, run again. NCCL's graphs can deadlock where ranks share a process.
fn on_ranks(ranks: usize, apart: Apart, work: impl FnOnce(Rank)) {
    if let (Ok(own), Some(folder)) = (env::var("TEST_RANK"), env::var_os("TEST_FOLDER")) {
        return work(Rank {
            rank: own.parse().unwrap(),
            ranks,
            folder: folder.into(),
            meetings: 0,
        });
    }
    let (folder, test) = (tempfile::tempdir().unwrap(), thread::current());
    let run = |own: usize| {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", test.name().unwrap(), "--nocapture"]);
        command.env("TEST_RANK", own.to_string()).env("TEST_FOLDER", folder.path());
        command.envs((apart == Apart::Nodes).then(|| ("NCCL_HOSTID", own.to_string())));
        let output = command.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    };
    thread::scope(|scope| (0..ranks).for_each(|own| _ = scope.spawn(move || run(own))));
    assert!(folder.path().join("1-0").exists(), "the ranks never met");
}

impl Rank {
    fn open(&self, setup: Setup) -> Cuda {
        let setup = Setup { rank: self.rank, ranks: self.ranks, ..setup };
        let cuda = Cuda::new(setup, Options { ordinal: self.rank, ..OPTIONS }).unwrap();
        // If a peer fails, this rank must not wait for ever.
        let interrupt = cuda.interrupt();
        thread::spawn(move || {
            thread::sleep(PATIENCE);
            interrupt();
        });
        cuda
    }

    /// Waits for all ranks, and returns what each brought.
    fn meet(&mut self, bytes: &[u8]) -> Vec<Vec<u8>> {
        self.meetings += 1;
        let path = |rank| self.folder.join(format!("{}-{rank}", self.meetings));
        let (draft, start) = (path(self.rank).with_extension("draft"), Instant::now());
        fs::write(&draft, bytes).and_then(|()| fs::rename(&draft, path(self.rank))).unwrap();
        while !(0..self.ranks).all(|rank| path(rank).exists()) {
            assert!(start.elapsed() < PATIENCE, "a rank did not come");
            thread::sleep(Duration::from_millis(5));
        }
        (0..self.ranks).map(|rank| fs::read(path(rank)).unwrap()).collect()
    }

    /// No rank leaves before all are done, since that would cut its last messages off.
    fn epoch(&mut self, cuda: &mut Cuda, work: impl FnOnce(&mut Cuda)) {
        let offers = self.meet(&cuda.offer().unwrap());
        cuda.join(&offers).unwrap();
        work(cuda);
        self.meet(&[]);
    }

    /// Runs its shard of `case`, once in each of two epochs.
    fn check(&mut self, case: &impl Case) {
        let mut cuda = self.open(case.setup());
        for _ in 0..2 {
            self.epoch(&mut cuda, |cuda| twin::compare(case, cuda).unwrap());
        }
        cuda.offer().unwrap();
        self.meet(&[]);
    }
}

/// Forty sequences, whose groups have changing shares of batches of the same and of other sizes.
fn groups(dtype: Dtype, hidden: usize) -> Groups {
    let decode = |slots: std::ops::Range<usize>| (0..40).map(move |s| slots.contains(&s).into());
    let mut steps: Vec<Vec<_>> = vec![(0..40).map(|slot| 1 + slot % 7).collect()];
    let runs = [17..21, 19..23, 0..3, 36..40, 0..40, 2..25, 15..39, 8..32, 0..1];
    steps.extend(runs.map(|slots| decode(slots).collect()));
    steps.push((0..40).map(|slot| if slot == 30 { 19 } else { 0 }).collect());
    Groups { dtype, hidden, steps }
}

#[test]
fn two_ranks_match_one() {
    need_gpus!(2);
    on_ranks(2, Apart::Nodes, |mut rank| {
        rank.check(&Products { dtype: Dtype::Bf16, hidden: 80, inner: 48, steps: vec![3, 20, 4] });
        rank.check(&Choices::small(Dtype::F16));
        rank.check(&groups(Dtype::F16, 48));
    });
}

#[test]
fn a_rank_may_have_an_empty_shard() {
    need_gpus!(2);
    on_ranks(2, Apart::Processes, |mut rank| {
        rank.check(&Products { dtype: Dtype::F16, hidden: 32, inner: 16, steps: vec![1, 20] });
        rank.check(&Choices { vocab: 21, prompt: 3, ..Choices::small(Dtype::Bf16) });
    });
}

#[test]
fn attention_groups_on_two_ranks_match_one() {
    need_gpus!(2);
    on_ranks(2, Apart::Processes, |mut rank| {
        rank.check(&groups(Dtype::F16, 272));
        let steps = vec![vec![2, 1], vec![1, 1], vec![0, 1]];
        for hidden in [7168, 8208] {
            rank.check(&Groups { dtype: Dtype::Bf16, hidden, steps: steps.clone() });
        }
    });
}

#[test]
fn attention_groups_on_four_ranks_match_one() {
    need_gpus!(4);
    on_ranks(4, Apart::Processes, |mut rank| rank.check(&groups(Dtype::Bf16, 80)));
}

/// A step that adds up what the ranks bring, in every number of every row.
struct Sum {
    table: <Cuda as Loader>::Matrix,
    norm: <Cuda as Loader>::Vector,
    rows: [<Cuda as Loader>::Sums; 3],
}

impl Sum {
    const WIDTH: usize = 16;

    fn setup() -> Setup {
        Products { dtype: Dtype::Bf16, hidden: Self::WIDTH, inner: 0, steps: vec![200] }.setup()
    }

    fn new(cuda: &mut Cuda, bits: u16) -> Result<Self> {
        let own = cuda.setup().vocab_rows(cuda.setup().rank);
        let elements = Elements::Half(vec![bits; Self::WIDTH].into());
        let table = HostMatrix { elements, rows: own.len(), columns: Self::WIDTH, stride: 0 };
        for slot in 0..cuda.setup().max_slots {
            cuda.admit(slot, &[own.start as u32; 2], 2, Sampling::GREEDY)?;
        }
        Ok(Self {
            table: cuda.matrix(&[table], None)?,
            norm: cuda.vector(&[1.0; Self::WIDTH])?,
            rows: [cuda.sums(Self::WIDTH)?, cuda.sums(Self::WIDTH)?, cuda.operand(Self::WIDTH)?],
        })
    }

    fn launch(
        &mut self,
        cuda: &mut Cuda,
        rows: usize,
        recorded: bool,
    ) -> Result<<Cuda as Backend>::Pending> {
        let spans = (0..rows).map(|slot| Span { slot, start: 0, len: 1 }).collect();
        let pick = |row| Pick { row, slot: row, position: 1, sample: false, top: 0 };
        let picks = (0..if recorded { rows } else { 0 }).map(pick).collect();
        cuda.begin(Batch { spans, own: None, picks })?;
        let [total, part, normed] = &mut self.rows;
        cuda.stage(Stage::Forward, |cuda| {
            cuda.embed(&self.table, part)?;
            cuda.reduce_add_norm(total, part, &self.norm, 1.0, normed)
        })?;
        cuda.submit()
    }
}

/// The ranks bring 1 and 2. NCCL adds them up in place, and the mailboxes leave them as they were.
fn check_way_of_adding(apart: Apart, by_mailbox: bool) {
    on_ranks(2, apart, |mut rank| {
        let (mut cuda, own) = (rank.open(Sum::setup()), 1.0 + rank.rank as f32);
        rank.epoch(&mut cuda, |cuda| {
            let mut sum = Sum::new(cuda, Dtype::Bf16.encode(own)).unwrap();
            // More steps are in flight than a mailbox has sides.
            let _steps = [1, 128, 3, 128, 128].map(|rows| sum.launch(cuda, rows, true).unwrap());
            let [total, part] = [0, 1].map(|index| cuda.read(&sum.rows[index]).unwrap());
            assert_eq!([total[0], total[127 * Sum::WIDTH]], [15.0, 9.0]);
            assert_eq!(part[0], if by_mailbox { own } else { 3.0 });
        });
        cuda.offer().unwrap();
        rank.meet(&[]);
    });
}

#[test]
fn ranks_of_one_node_add_up_small_batches_themselves() {
    need_gpus!(2);
    check_way_of_adding(Apart::Processes, true);
}

#[test]
fn ranks_of_different_nodes_use_nccl() {
    need_gpus!(2);
    check_way_of_adding(Apart::Nodes, false);
}

#[test]
fn ranks_send_even_the_bits_that_mark_an_empty_mailbox() {
    need_gpus!(2);
    on_ranks(2, Apart::Processes, |mut rank| {
        let mut cuda = rank.open(Sum::setup());
        rank.epoch(&mut cuda, |cuda| {
            let mut sum = Sum::new(cuda, 0xffff).unwrap();
            sum.launch(cuda, 1, true).unwrap().wait().unwrap();
            assert!(cuda.read(&sum.rows[0]).unwrap().iter().all(|value| value.is_nan()));
        });
    });
}

/// Whether `work` is still waiting when it is interrupted is up to chance. It must fail either way.
fn assert_interrupted<T>(cuda: &mut Cuda, work: impl FnOnce(&mut Cuda) -> Result<T>) {
    let interrupt = cuda.interrupt();
    let error = thread::scope(|scope| {
        scope.spawn(move || {
            thread::sleep(Duration::from_millis(200));
            interrupt();
        });
        work(cuda).err().expect("it cannot succeed without its peer")
    });
    assert_eq!(error.to_string(), "the GPU's work was interrupted");
}

#[test]
fn a_rank_that_waits_in_vain_is_interrupted_and_joins_again() {
    need_gpus!(2);
    on_ranks(2, Apart::Processes, |mut rank| {
        let (mut cuda, waits) = (rank.open(Sum::setup()), rank.rank == 0);
        let offers = rank.meet(&cuda.offer().unwrap());
        if waits {
            assert_interrupted(&mut cuda, |cuda| cuda.join(&offers));
        }
        for (rows, recorded) in [(2, true), (2, false), (200, true), (200, false)] {
            rank.epoch(&mut cuda, |cuda| {
                let mut sum = Sum::new(cuda, Dtype::Bf16.encode(1.0)).unwrap();
                sum.launch(cuda, rows, recorded).unwrap().wait().unwrap();
                assert_eq!(cuda.read(&sum.rows[0]).unwrap(), vec![2.0; rows * Sum::WIDTH]);
                if waits {
                    assert_interrupted(cuda, |cuda| sum.launch(cuda, rows, recorded)?.wait());
                }
            });
        }
    });
}
