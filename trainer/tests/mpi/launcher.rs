use std::fs;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::harness::{Job, golden};

pub(crate) const MODES: [&str; 2] = ["train.parallel=data", "train.parallel=pipeline"];

/// Four steps with dropout: two of examples that differ in length, one of text alone, and one of a single example.
/// Validation scores its answers.
pub(crate) fn job(case: &str) -> Job {
    let golden_records = fs::read_to_string(golden("data/train.jsonl")).unwrap();
    let records: Vec<Value> = golden_records.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let order = [0, 1, 2, 3, 0, 3, 1, 1, 0, 2, 3, 1, 2, 2, 2, 2, 2, 2, 1];
    let job = Job::case(case).with_records(&order.map(|index| records[index].clone()));
    // The same kinds of example, with other images and another question.
    job.write("held-out/records.jsonl", golden_records.replace("Was heißt", "Was ist"));
    for name in ["0.png", "1.png", "2.png", "3.png"] {
        image::open(golden("data").join(name)).unwrap().fliph().save(job.path("held-out").join(name)).unwrap();
    }
    job.set(&[
        "data.validation=held-out/records.jsonl",
        "lora.dropout=0.2",
        "train.gradient_accumulation=6",
        "train.max_steps=4",
        "train.max_grad_norm=0.5",
        "generate.max_new_tokens=3",
    ])
}

/// `mpirun`, at work. Its ranks' output goes to a file in rank 0's folder.
pub(crate) struct Run<'a> {
    leader: &'a Job,
    mpirun: Child,
}

impl<'a> Run<'a> {
    /// A rank for each job, in that job's folder.
    pub(crate) fn start(jobs: &[&'a Job], words: &str) -> Self {
        Self::start_with(jobs, words, &[])
    }

    pub(crate) fn start_with(jobs: &[&'a Job], words: &str, variables: &[(&str, &str)]) -> Self {
        let leader = jobs[0];
        let mut mpirun = Command::new("mpirun");
        mpirun.args(["--oversubscribe", "--allow-run-as-root", "--mca", "pml", "ob1", "--mca", "btl", "self,tcp"]);
        mpirun.args(["--mca", "btl_tcp_if_include", "lo", "--mca", "oob_tcp_if_include", "lo"]);
        for (rank, command) in jobs.iter().map(|job| job.command(words)).enumerate() {
            mpirun.args((rank > 0).then_some(":")).args(["-n", "1", "--wdir"]).args(command.get_current_dir());
            mpirun.arg(command.get_program()).args(command.get_args());
            mpirun.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        }
        // Launchers that start at the same time must not share a session folder.
        mpirun.envs(variables.iter().copied()).env("TMPDIR", leader.path(""));
        let log = fs::File::create(leader.path("log")).unwrap();
        Self { leader, mpirun: mpirun.stdout(log.try_clone().unwrap()).stderr(log).spawn().expect("Open MPI's mpirun") }
    }

    fn log(&self) -> String {
        fs::read_to_string(self.leader.path("log")).unwrap()
    }

    pub(crate) fn wait_until(&mut self, is_done: impl Fn(&mut Self) -> bool) {
        let deadline = Instant::now() + Duration::from_secs(120);
        while !is_done(self) {
            assert!(Instant::now() < deadline, "the run hangs: {}", self.log());
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    pub(crate) fn after_steps(mut self, steps: usize) -> Self {
        self.wait_until(|run| {
            assert!(run.mpirun.try_wait().unwrap().is_none(), "the run has ended: {}", run.log());
            run.leader.events("step").len() >= steps
        });
        self
    }

    /// Returns all that it printed.
    #[track_caller]
    pub(crate) fn ends_with(mut self, status: i32) -> String {
        self.wait_until(|run| run.mpirun.try_wait().unwrap().is_some());
        assert_eq!(self.mpirun.wait().unwrap().code(), Some(status), "{}", self.log());
        self.log()
    }

    pub(crate) fn id(&self) -> u32 {
        self.mpirun.id()
    }

    pub(crate) fn id_of_rank(&self, rank: usize) -> u32 {
        let mark = format!("\0OMPI_COMM_WORLD_RANK={rank}\0");
        let parent = self.id().to_string();
        let is_rank = |&id: &u32| {
            status(id, "PPid:").is_some_and(|id| id == parent)
                && fs::read(format!("/proc/{id}/environ"))
                    .is_ok_and(|environment| String::from_utf8_lossy(&environment).contains(&mark))
        };
        let ids = fs::read_dir("/proc").unwrap().flatten();
        ids.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).find(is_rank).unwrap()
    }
}

/// A test that fails leaves no ranks behind.
impl Drop for Run<'_> {
    fn drop(&mut self) {
        if self.mpirun.try_wait().unwrap().is_none() {
            signal(self.id(), "TERM");
            self.mpirun.wait().unwrap();
        }
    }
}

/// A line of what Linux says of a process.
pub(crate) fn status(id: u32, key: &str) -> Option<String> {
    let text = fs::read_to_string(format!("/proc/{id}/status")).ok()?;
    text.lines().find_map(|line| Some(line.strip_prefix(key)?.trim().to_owned()))
}

pub(crate) fn signal(id: u32, name: &str) {
    assert!(Command::new("sh").args(["-c", &format!("kill -s {name} {id}")]).status().unwrap().success());
}
