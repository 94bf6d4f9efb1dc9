//! Predicts the trace at a size that has not been tried, from how each request grows with the size.

use std::collections::HashSet;

use super::{Event, Trace};

/// Two traces differ by the odd buffer. To get back in step, so many requests of the two together are skipped at most.
const MOST_SKIPPED: usize = 8;
/// A trace that is longer may also have whole passages of its own, of at most so many requests.
const LONGEST_PASSAGE: usize = 1000;
/// Two traces are in step if this many requests in a row agree.
const AGREEING_REQUESTS: usize = 4;
/// A volume grows as the cube of its side. Anything steeper comes of pairing two requests that have nothing in common.
const HIGHEST_POWER: f64 = 3.0;
/// A predicted request is held to this, which no GPU has, so that sums of requests cannot overflow.
const MOST_BYTES: f64 = (1_u64 << 44) as f64;

/// A trace, and the law by which each of its requests grows.
pub(crate) struct Growth<'a> {
    trace: &'a Trace,
    size: usize,
    laws: Vec<Law>,
}

#[derive(Clone, Copy)]
enum Law {
    /// So many bytes for each unit of the size, which may be none.
    Linear(f64),
    Power(f64),
}

impl<'a> Growth<'a> {
    /// From one trace alone. What the batch divides is taken to grow with it, which seldom errs if that is a prime.
    ///
    /// Of the rest, the weights and their like are fixed. They are known by a request that lasts to the end and has their
    /// size, in this precision or another. Anything else may hold the batch with some padding, and is taken to grow too.
    pub fn of_batch(trace: &'a Trace, batch: usize) -> Self {
        let mut lasts = vec![true; trace.requests.len()];
        for event in &trace.events {
            if let Event::Defer(index) | Event::Free(index) = event {
                lasts[*index as usize] = false;
            }
        }
        let lasting = trace.requests.iter().zip(lasts).filter(|(_, lasts)| *lasts).map(|(request, _)| request.bytes);
        let weights: HashSet<_> = lasting.flat_map(|bytes| [bytes / 2, bytes, 2 * bytes]).collect();
        Self::proportional_unless(trace, batch, |bytes| !bytes.is_multiple_of(batch as u64) && weights.contains(&bytes))
    }

    /// From a trace and one at another size, which should be far from it. Their requests are paired in order.
    ///
    /// Nearly all requests are fixed or proportional to a batch, so where many in a row are neither, the two traces are
    /// doing different things, as compiled code does at different sizes. That does not hold for other sizes.
    pub fn between(trace: &'a Trace, size: usize, other: &Trace, other_size: usize, is_batch: bool) -> Self {
        // Workspaces come and go with cuDNN's choice of algorithm, so they get no partners.
        let paired = |trace: &Trace| -> Vec<(usize, u64)> {
            let requests = trace.requests.iter().enumerate().filter(|(_, request)| !request.is_workspace);
            requests.map(|(index, request)| (index, request.bytes)).collect()
        };
        let (all_ours, all_theirs) = (paired(trace), paired(other));
        let their_sizes: HashSet<_> = all_theirs.iter().map(|&(_, bytes)| bytes).collect();
        let mut growth = Self::proportional_unless(trace, size, |bytes| their_sizes.contains(&bytes));

        let agree = |((_, one), (_, other)): (&(usize, u64), &(usize, u64))| {
            one == other || u128::from(*one) * other_size as u128 == u128::from(*other) * size as u128
        };
        let (mut ours, mut theirs) = (&all_ours[..], &all_theirs[..]);
        while let ([one, ..], [other, ..]) = (ours, theirs) {
            if !agree((one, other)) {
                let are_in_step = |&(our_skip, their_skip): &(usize, usize)| {
                    let pairs = ours.iter().skip(our_skip).zip(theirs.iter().skip(their_skip));
                    pairs.take(AGREEING_REQUESTS).take_while(|&pair| agree(pair)).count() == AGREEING_REQUESTS
                };
                let short_skips = (1..=MOST_SKIPPED).flat_map(|all| (0..=all).map(move |ours| (ours, all - ours)));
                let passages = (1..=ours.len().abs_diff(theirs.len()).min(LONGEST_PASSAGE))
                    .map(|length| if ours.len() > theirs.len() { (length, 0) } else { (0, length) });
                let skip = short_skips.chain(passages).find(are_in_step);
                let unpaired = match skip {
                    None if is_batch && all_ours.len() != all_theirs.len() => Some((1, 1)),
                    skip => skip.filter(|(ours, theirs)| ours != theirs),
                };
                if let Some((our_skip, their_skip)) = unpaired {
                    (ours, theirs) = (&ours[our_skip..], &theirs[their_skip..]);
                    continue;
                }
            }
            growth.laws[one.0] = Law::through((size as f64, one.1 as f64), (other_size as f64, other.1 as f64));
            (ours, theirs) = (&ours[1..], &theirs[1..]);
        }
        growth
    }

    fn proportional_unless(trace: &'a Trace, size: usize, is_fixed: impl Fn(u64) -> bool) -> Self {
        let law = |bytes| Law::Linear(if is_fixed(bytes) { 0.0 } else { bytes as f64 / size as f64 });
        Self { trace, size, laws: trace.requests.iter().map(|request| law(request.bytes)).collect() }
    }

    pub fn trace_at(&self, size: usize) -> Trace {
        let (ratio, difference) = (size as f64 / self.size as f64, size as f64 - self.size as f64);
        let mut trace = self.trace.clone();
        for (request, law) in trace.requests.iter_mut().zip(&self.laws) {
            let bytes = match law {
                Law::Linear(slope) => request.bytes as f64 + slope * difference,
                Law::Power(power) => request.bytes as f64 * ratio.powf(*power),
            };
            request.bytes = (bytes.min(MOST_BYTES) + 0.5) as u64;
        }
        trace.unrecorded_bytes = (trace.unrecorded_bytes as f64 * ratio) as u64;
        trace
    }
}

impl Law {
    /// Through two points, each a size and its bytes.
    fn through((size, bytes): (f64, f64), (other_size, other_bytes): (f64, f64)) -> Self {
        match (bytes / other_bytes).ln() / (size / other_size).ln() {
            power if power > 1.001 => Self::Power(power.min(HIGHEST_POWER)),
            _ => Self::Linear(((bytes - other_bytes) / (size - other_size)).max(0.0)),
        }
    }
}
