//! The threads that run the CPU's ops. A login node often allows a user fewer threads than it has cores.

use std::num::NonZero;
use std::sync::{OnceLock, mpsc};
use std::{env, thread};

use rayon::{ThreadBuilder, ThreadPoolBuilder};

static STARTED_COUNT: OnceLock<usize> = OnceLock::new();

/// How many threads run the ops, or would if they were started. Unlike rayon's own count, this starts none.
pub(crate) fn count() -> usize {
    STARTED_COUNT.get().copied().unwrap_or_else(wanted_count)
}

fn wanted_count() -> usize {
    let asked = env::var("RAYON_NUM_THREADS").ok().and_then(|text| text.parse().ok());
    asked.or_else(|| thread::available_parallelism().ok()).map_or(1, NonZero::get)
}

/// Starts rayon's global pool with the threads that the system allows, or else makes the calling thread the pool.
///
/// rayon has one attempt at its pool, and panics later if a thread was refused. So the threads are started first, and
/// wait to be given their part in a pool of their number.
pub fn start_threads() {
    let start_waiting_thread = |_| {
        let (sender, receiver) = mpsc::sync_channel::<ThreadBuilder>(1);
        let handle = thread::Builder::new().spawn(move || receiver.recv().map(ThreadBuilder::run));
        Some((sender, handle.ok()?))
    };
    let wanted = wanted_count();
    let mut threads: Vec<_> = (0..wanted).map_while(start_waiting_thread).collect();
    if threads.len() < wanted {
        // The limit is shared with the user's shell and with CUDA's driver, so half of the threads are given back.
        for (sender, handle) in threads.split_off(threads.len() / 2) {
            drop(sender);
            let _ = handle.join();
        }
    }
    let builder = ThreadPoolBuilder::new().num_threads(threads.len().max(1));
    let builder = if threads.is_empty() { builder.use_current_thread() } else { builder };
    let builder = builder.spawn_handler(|part| {
        let _ = threads[part.index()].0.send(part);
        Ok(())
    });
    // The build fails only if a user's program has made the global pool already, and that pool then serves.
    let _ = builder.build_global();
    let _ = STARTED_COUNT.set(rayon::current_num_threads());
}
