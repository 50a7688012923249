//! Experts that stay on the disk. One layer's are on the device at a time, while a thread reads the next layer's.

use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use anyhow::Result;
use rayon::{ThreadPool, ThreadPoolBuilder};
use vlft_weights::Frozen;

use crate::backend::{Direction, WeightStorage};
use crate::{Engine, Weight};

type ReadStack = Arc<dyn Fn() -> Result<Frozen> + Send + Sync>;

/// Repacks the experts that are being read. The global pool cannot: its only thread may be the one that waits for them.
static READERS: LazyLock<ThreadPool> = LazyLock::new(|| {
    let threads = rayon::current_num_threads();
    ThreadPoolBuilder::new().num_threads(threads).build().expect("the system starts threads")
});

/// The streamed stacks of a model's layers.
#[derive(Clone, Default)]
pub struct WeightStream(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// Each layer's number in the model, with its stacks.
    layers: Vec<(usize, Vec<ReadStack>)>,
    current: Option<Resident>,
    next: Option<Reading>,
}

struct Resident {
    layer: usize,
    weights: Vec<Weight>,
    /// A CPU multiplies straight from these.
    _stacks: Vec<Mapped>,
}

struct Reading {
    layer: usize,
    thread: JoinHandle<Result<Vec<Mapped>>>,
}

/// A stack whose pages leave the resident memory when it is dropped.
struct Mapped(Arc<Frozen>);

impl Drop for Mapped {
    fn drop(&mut self) {
        self.0.release();
    }
}

impl WeightStream {
    /// A stack of this `shape` that `read` gives each time it is needed. Layers must be added in their order.
    pub fn add(
        &self,
        engine: &Engine,
        layer: usize,
        shape: [usize; 3],
        read: impl Fn() -> Result<Frozen> + Send + Sync + 'static,
    ) -> Weight {
        let layers = &mut self.lock().layers;
        if layers.last().is_none_or(|&(last, _)| last != layer) {
            layers.push((layer, Vec::new()));
        }
        let layer = layers.len() - 1;
        let stacks = &mut layers[layer].1;
        stacks.push(Arc::new(read));
        let stack = stacks.len() - 1;
        let stream = self.clone();
        let engine = engine.clone();
        let resident = move |rows, direction| {
            // With fewer rows than experts, as in generation, a CPU reads only the pages of the experts that are chosen.
            stream.resident(&engine, layer, stack, rows >= shape[0] || engine.is_gpu(), direction)
        };
        Weight::new(shape, WeightStorage::Streamed(Arc::new(resident)))
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `layer` and `stack` are indices into [`State::layers`].
    fn resident(
        &self,
        engine: &Engine,
        layer: usize,
        stack: usize,
        reads_whole: bool,
        direction: Direction,
    ) -> Result<Weight> {
        let mut state = self.lock();
        if let Some(current) = state.current.as_ref().filter(|current| current.layer == layer) {
            return Ok(current.weights[stack].clone());
        }
        let previous = state.current.take().map(|current| current.layer);
        let stacks = state.finish_reading(layer, reads_whole)?;
        let following = state.following(layer, previous, direction);
        state.next = (following != layer).then(|| state.start_reading(following, reads_whole));
        let weights = stacks.iter().map(|Mapped(frozen)| engine.place(frozen.clone())).collect::<Result<Vec<_>>>()?;
        Ok(state.current.insert(Resident { layer, weights, _stacks: stacks }).weights[stack].clone())
    }
}

impl State {
    /// The layer that is likely to be needed after `layer`. A wrong guess costs only time.
    fn following(&self, layer: usize, previous: Option<usize>, direction: Direction) -> usize {
        let is_last = layer + 1 == self.layers.len();
        let goes_back =
            if is_last { direction == Direction::BothWays } else { previous.is_some_and(|previous| previous > layer) };
        if goes_back && layer > 0 { layer - 1 } else { (layer + 1) % self.layers.len() }
    }

    fn start_reading(&self, layer: usize, reads_whole: bool) -> Reading {
        let stacks = self.layers[layer].1.clone();
        let read = move |read: ReadStack| {
            let frozen = read()?;
            if reads_whole {
                frozen.populate();
            }
            Ok(Mapped(Arc::new(frozen)))
        };
        Reading { layer, thread: thread::spawn(move || READERS.install(|| stacks.into_iter().map(read).collect())) }
    }

    fn finish_reading(&mut self, layer: usize, reads_whole: bool) -> Result<Vec<Mapped>> {
        let join = |reading: Reading| reading.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        match self.next.take() {
            Some(reading) if reading.layer == layer => join(reading),
            // The other layer is dropped first, so that no more than two are ever in memory.
            other => {
                drop(other.map(join));
                join(self.start_reading(layer, reads_whole))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_pass_reads_a_layer_twice_or_one_that_it_does_not_need() {
        for (direction, order, expected) in [
            (Direction::Forward, &[0, 1, 2, 3, 0, 1][..], &[0, 1, 2, 3, 0, 1, 2][..]),
            (Direction::BothWays, &[0, 1, 2, 3, 3, 2, 2, 1, 0, 0, 1], &[0, 1, 2, 3, 2, 1, 0, 1, 2]),
        ] {
            let stream = WeightStream::default();
            let reads = Arc::new(Mutex::new(Vec::new()));
            let weights = [0, 1, 2, 3].map(|layer| {
                let reads = reads.clone();
                stream.add(&Engine::cpu(), 2 * layer, [1; 3], move || {
                    reads.lock().unwrap().push(layer);
                    Ok(Frozen::from_values(vec![layer as f32], [1; 3]))
                })
            });
            for &layer in order {
                let resident = weights[layer].resident(1, direction).unwrap();
                assert!(matches!(resident.storage, WeightStorage::Host(frozen) if frozen.values() == [layer as f32]));
            }
            stream.lock().next.take().unwrap().thread.join().unwrap().unwrap();
            assert_eq!(*reads.lock().unwrap(), expected);
        }
    }
}
