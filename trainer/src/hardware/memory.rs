//! How much memory the process and the machine have, by Linux and the GPU's driver, and how much a run may take.

use std::ffi::OsString;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use vlft_ops::Engine;

const RESERVE: &str = "VLFT_RESERVE_MIB";
/// cuBLAS's workspace, the kernels, the staging buffers and a tile of unpacked weights.
const GPU_WORKSPACE_BYTES: usize = 256 << 20;
/// The CUDA context, which the driver allocates.
const GPU_CONTEXT_BYTES: usize = 768 << 20;

/// A line of the memory plan: its name, and its bytes.
pub(crate) type Need = (&'static str, usize);

/// Where a run's weights and activations lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum MemoryKind {
    Host,
    /// The host's memory, which a GPU shares.
    Unified,
    /// A GPU's own memory, with its free bytes.
    Discrete(usize),
}

/// The memory that a run is planned in.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct MemoryBudget {
    kind: MemoryKind,
    ranks_on_host: usize,
    ranks_on_gpu: usize,
    /// The bytes that the plan leaves to the rest of the machine. A run stops if less than half of them is available.
    pub(crate) reserve: usize,
}

impl MemoryBudget {
    pub(crate) fn of(engine: &Engine) -> Result<Self> {
        let (kind, reserve) = match engine.gpu_memory()?.map(|memory| (memory.free, memory.total)) {
            None => (MemoryKind::Host, 128 << 20),
            Some((Some(free), _)) => (MemoryKind::Discrete(free), 128 << 20),
            // A GPU's pages cannot be swapped or reclaimed, so the machine may freeze before anything is killed.
            Some((None, total)) => (MemoryKind::Unified, total / 32),
        };
        let parse = |text: OsString| {
            let bytes = text.to_str().and_then(|text| text.parse::<usize>().ok()?.checked_mul(1 << 20));
            bytes.with_context(|| format!("{RESERVE} must be a whole number of MiB"))
        };
        let reserve = std::env::var_os(RESERVE).filter(|text| !text.is_empty()).map_or(Ok(reserve), parse)?;
        Ok(Self { kind, ranks_on_host: 1, ranks_on_gpu: 1, reserve })
    }

    pub(crate) fn shared_by(self, ranks_on_host: usize, ranks_on_gpu: usize) -> Self {
        Self { ranks_on_host, ranks_on_gpu, ..self }
    }

    pub(crate) fn has_gpu(self) -> bool {
        self.kind != MemoryKind::Host
    }

    /// The most that a run can take, including what it already has. A limit that the user `asked` for may use the reserve.
    pub(crate) fn limit(self, asked: Option<usize>) -> usize {
        let (all, reserve) = match self.kind {
            MemoryKind::Discrete(free) => (free / self.ranks_on_gpu + GPU_CONTEXT_BYTES, 0),
            _ => (
                available().map_or(usize::MAX, |free| free / self.ranks_on_host + resident()),
                self.reserve / self.ranks_on_host,
            ),
        };
        asked.filter(|&asked| asked <= all).unwrap_or(all.saturating_sub(reserve))
    }

    /// Beside a GPU with its own memory, the most that a run can take of the host's.
    pub(crate) fn host_limit(self) -> Option<usize> {
        matches!(self.kind, MemoryKind::Discrete(_)).then(|| Self { kind: MemoryKind::Host, ..self }.limit(None))
    }

    /// The host's memory for vision features, given what the plan leaves `spare` of it. Reading them from the disk
    /// costs a CPU nothing beside its step, but keeps a GPU waiting.
    pub(crate) fn cache_bytes(self, spare: usize) -> usize {
        if self.has_gpu() { (spare / 2).min(4 << 30) } else { spare.min(32 << 20) }
    }

    /// What a run needs of this memory beside its tensors. `host` lists the host's allocations, and the sizes are bytes.
    pub(crate) fn overhead(self, host: &[Need], activations: usize, adapter: usize) -> Vec<Need> {
        // An eighth of the activations is for fragmentation in the memory pool.
        let gpu = ("GPU context, workspaces", GPU_CONTEXT_BYTES + GPU_WORKSPACE_BYTES + activations / 8);
        match self.kind {
            MemoryKind::Host => host.to_vec(),
            // The pool keeps what activations have freed, so a checkpoint's copies need room of their own.
            MemoryKind::Unified => [host, &[gpu, saving(adapter)]].concat(),
            MemoryKind::Discrete(_) => vec![gpu],
        }
    }
}

/// The host's copies of the adapter and its two moments. `adapter` is its size in bytes.
pub(crate) fn saving(adapter: usize) -> Need {
    ("saving a checkpoint", 3 * adapter)
}

/// The most that the process has held, on the host and on a GPU together.
pub(crate) fn peak(engine: &Engine) -> Result<usize> {
    Ok(kibibytes("/proc/self/status", "VmHWM:").unwrap_or(0) + engine.gpu_memory()?.map_or(0, |memory| memory.peak))
}

/// The number after `key` on its line.
fn field(text: &str, key: &str) -> Option<usize> {
    let mut words = text.lines().map(str::split_whitespace);
    words.find_map(|mut words| (words.next()? == key).then(|| words.next()?.parse().ok())?)
}

fn kibibytes(path: &str, key: &str) -> Option<usize> {
    Some(field(&fs::read_to_string(path).ok()?, key)? * 1024)
}

pub(crate) fn resident() -> usize {
    kibibytes("/proc/self/status", "VmRSS:").unwrap_or(0)
}

pub(crate) fn total() -> Option<usize> {
    kibibytes("/proc/meminfo", "MemTotal:")
}

/// How much more can be allocated without swapping or being killed. Page cache counts as free.
pub(crate) fn available() -> Option<usize> {
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    kibibytes("/proc/meminfo", "MemAvailable:")
        .into_iter()
        .chain(cgroup_free_bytes(Path::new("/sys/fs/cgroup"), &groups))
        .min()
}

/// The least free memory in this process's control group and those above it, in either version of the interface.
fn cgroup_free_bytes(root: &Path, groups: &str) -> Option<usize> {
    let free_bytes = groups.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (root, [limit, usage, prefix]) = match controllers {
            "" => (root.to_owned(), ["memory.max", "memory.current", ""]),
            "memory" => (root.join("memory"), ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_"]),
            _ => return None,
        };
        let memory = |group: &Path| {
            let read = |name: &str| fs::read_to_string(root.join(group).join(name)).ok();
            let number = |name| read(name)?.trim().parse::<usize>().ok();
            let stat = read("memory.stat")?;
            let cache =
                ["active_file", "inactive_file"].iter().filter_map(|key| field(&stat, &format!("{prefix}{key}")));
            Some(number(limit)?.saturating_sub(number(usage)?.saturating_sub(cache.sum())))
        };
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(memory).min()
    });
    free_bytes.min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_discrete_gpu_is_planned_in_its_own_memory_and_a_unified_one_in_the_hosts() {
        let [host, unified, discrete] = [MemoryKind::Host, MemoryKind::Unified, MemoryKind::Discrete(5 << 40)]
            .map(|kind| MemoryBudget { kind, ranks_on_host: 1, ranks_on_gpu: 1, reserve: 0 });
        let overhead =
            |memory: MemoryBudget| memory.overhead(&[("program", 7)], 800, 10).iter().map(|need| need.1).sum::<usize>();
        let gpu = GPU_CONTEXT_BYTES + GPU_WORKSPACE_BYTES + 100;
        assert_eq!([host, unified, discrete].map(overhead), [7, 37 + gpu, gpu]);
        assert_eq!([None, Some(9)].map(|asked| discrete.limit(asked)), [(5 << 40) + GPU_CONTEXT_BYTES, 9]);
        assert_eq!(discrete.shared_by(4, 2).limit(None), (5 << 39) + GPU_CONTEXT_BYTES);
        assert!(discrete.host_limit().is_some_and(|limit| limit < 5 << 40) && unified.host_limit().is_none());
        assert_eq!([host, discrete].map(|memory| memory.cache_bytes(1 << 30)), [32 << 20, 512 << 20]);
        assert!(total().is_none_or(|total| unified.limit(Some(usize::MAX)) <= total + resident()));
    }

    #[test]
    fn the_tightest_group_counts_and_its_page_cache_is_free() {
        let root = tempfile::tempdir().unwrap();
        for (group, limit) in [("outer", "1000"), ("outer/inner", "max")] {
            let folder = root.path().join(group);
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join("memory.max"), format!("{limit}\n")).unwrap();
            fs::write(folder.join("memory.current"), "700\n").unwrap();
            fs::write(folder.join("memory.stat"), "anon 400\ninactive_file 200\nactive_file 100\n").unwrap();
        }
        assert_eq!(cgroup_free_bytes(root.path(), "0::/outer/inner\n"), Some(600));
        assert_eq!(cgroup_free_bytes(root.path(), "0::/\n"), None);
    }
}
