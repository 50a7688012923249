//! What `mpirun` or `srun` has told this process, through its environment.

/// Each launcher's variables for the rank and the world size. `mpirun` comes first, as inside a Slurm job it passes on
/// Slurm's variables too. `SLURM_NTASKS` is not used: a batch script has it as well, and is a single process.
const GLOBAL_VARIABLES: [[&str; 2]; 3] = [
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
    ["PMI_RANK", "PMI_SIZE"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
];
/// The variables for the rank and the number of ranks within one machine.
const LOCAL_VARIABLES: [[&str; 2]; 2] =
    [["OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"], ["MPI_LOCALRANKID", "MPI_LOCALNRANKS"]];

/// This process among those that were started with it. Started by itself, it is rank 0 of 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launch {
    pub rank: usize,
    pub ranks: usize,
    /// Among the ranks that share this machine's cores and GPUs. Under Slurm it is 0 of 1, as Slurm divides those.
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
        let read = |names: &[[&str; 2]]| {
            let first = names.iter().find_map(|[rank, ranks]| Some((number(rank).unwrap_or(0), number(ranks)?)));
            first.filter(|(rank, ranks)| rank < ranks).unwrap_or((0, 1))
        };
        let (rank, ranks) = read(&GLOBAL_VARIABLES);
        let (local_rank, local_ranks) = read(&LOCAL_VARIABLES);
        Self { rank, ranks, local_rank, local_ranks }
    }
}
