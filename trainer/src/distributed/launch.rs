//! What `mpirun` or `srun` has told this process, through its environment.

/// The variables with a process's rank and with the number of ranks. `mpirun` in a Slurm job sets its own and passes
/// Slurm's on, so it comes first. `SLURM_NTASKS` would not do: a batch script has it too, and is a single process.
const AMONG_ALL: [[&str; 2]; 3] = [
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
    ["PMI_RANK", "PMI_SIZE"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
];
/// The same among the ranks of one machine.
const ON_MACHINE: [[&str; 2]; 2] =
    [["OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"], ["MPI_LOCALRANKID", "MPI_LOCALNRANKS"]];

/// This process among those that were started with it. Started by itself, it is rank 0 of 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launch {
    pub rank: usize,
    pub ranks: usize,
    /// Among the ranks that share this machine's cores and GPUs. Slurm gives each task its own.
    pub local_rank: usize,
    pub local_ranks: usize,
}

/// As in "rank 1 on spark-2".
impl std::fmt::Display for Launch {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(&super::name_of(self.rank))
    }
}

impl Launch {
    pub fn detect() -> Self {
        let number = |name: &str| std::env::var(name).ok()?.parse::<usize>().ok();
        let place = |names: &[[&str; 2]]| {
            let first = names.iter().find_map(|[rank, ranks]| Some((number(rank).unwrap_or(0), number(ranks)?)));
            first.filter(|(rank, ranks)| rank < ranks).unwrap_or((0, 1))
        };
        let (rank, ranks) = place(&AMONG_ALL);
        let (local_rank, local_ranks) = place(&ON_MACHINE);
        Self { rank, ranks, local_rank, local_ranks }
    }
}
