//! Predicts the trace at a size that has not been tried, from how each request grows with the size.

use std::collections::HashSet;

use super::{Event, Request, Trace};

/// Two traces differ by the odd workspace or buffer. To get back in step, this many requests are skipped at most.
const MOST_SKIPPED: usize = 8;
/// Two traces are in step if this many requests in a row agree.
const AGREEING_REQUESTS: usize = 3;
/// A volume grows as the cube of its side. Anything steeper comes of pairing two requests that have nothing in common.
const HIGHEST_POWER: f64 = 3.0;

/// A trace, and for each of its requests the power of the size with which that grows.
pub(crate) struct Growth<'a> {
    trace: &'a Trace,
    size: usize,
    powers: Vec<f64>,
}

impl<'a> Growth<'a> {
    /// From one trace alone. What the batch divides is taken to grow with it, which seldom errs if that is a prime.
    ///
    /// Of the rest, the weights and their like are fixed. They are known by a request that lasts to the end and has their
    /// size, in this precision or another. Anything else may hold the batch with some padding, and is taken to grow too.
    pub fn of_batch(trace: &'a Trace, batch: usize) -> Self {
        let mut lasts = vec![true; trace.requests.len()];
        for event in &trace.events {
            if let Event::Free(index) = event {
                lasts[*index as usize] = false;
            }
        }
        let lasting = trace.requests.iter().zip(lasts).filter(|(_, lasts)| *lasts).map(|(request, _)| request.bytes);
        let weights: HashSet<_> = lasting.flat_map(|bytes| [bytes / 2, bytes, 2 * bytes]).collect();
        let grows = |request: &Request| request.bytes.is_multiple_of(batch as u64) || !weights.contains(&request.bytes);
        Self { trace, size: batch, powers: trace.requests.iter().map(|request| f64::from(grows(request))).collect() }
    }

    /// From a trace and one at another size, which should be far from it.
    pub fn between(trace: &'a Trace, size: usize, other: &Trace, other_size: usize) -> Self {
        let (ours, theirs) = (&trace.requests, &other.requests);
        let agree = |(one, other): (&Request, &Request)| {
            let is_proportional = u128::from(one.bytes) * other_size as u128 == u128::from(other.bytes) * size as u128;
            one.bytes == other.bytes || is_proportional
        };
        let are_in_step = |ours: Option<&[Request]>, theirs: Option<&[Request]>| {
            let pairs = ours.into_iter().flatten().zip(theirs.into_iter().flatten());
            let sizes = pairs.filter(|(one, other)| !(one.is_workspace && other.is_workspace));
            sizes.take(AGREEING_REQUESTS).filter(|&pair| agree(pair)).count() == AGREEING_REQUESTS
        };

        // A request without a partner is taken to grow in proportion, as a workspace does.
        let mut powers = vec![1.0; ours.len()];
        let (mut our_index, mut their_index) = (0, 0);
        while let Some((one, other)) = ours.get(our_index).zip(theirs.get(their_index)) {
            if one.is_workspace || other.is_workspace {
                our_index += usize::from(one.is_workspace);
                their_index += usize::from(other.is_workspace);
                continue;
            }
            if !agree((one, other)) {
                let mut skips = (1..=MOST_SKIPPED).flat_map(|all| (0..=all).map(move |ours| (ours, all - ours)));
                let skip =
                    skips.find(|skip| are_in_step(ours.get(our_index + skip.0..), theirs.get(their_index + skip.1..)));
                if let Some(skip) = skip.filter(|skip| skip.0 != skip.1) {
                    (our_index, their_index) = (our_index + skip.0, their_index + skip.1);
                    continue;
                }
            }
            let power = (one.bytes as f64 / other.bytes as f64).ln() / (size as f64 / other_size as f64).ln();
            powers[our_index] = power.clamp(0.0, HIGHEST_POWER);
            (our_index, their_index) = (our_index + 1, their_index + 1);
        }
        Self { trace, size, powers }
    }

    pub fn trace_at(&self, size: usize) -> Trace {
        let ratio = size as f64 / self.size as f64;
        let mut trace = self.trace.clone();
        for (request, &power) in trace.requests.iter_mut().zip(&self.powers).filter(|(_, power)| **power != 0.0) {
            request.bytes = (request.bytes as f64 * ratio.powf(power)).round().min(MOST_BYTES) as u64;
        }
        trace.unrecorded_bytes = (trace.unrecorded_bytes as f64 * ratio) as u64;
        trace
    }
}

/// A predicted request is held to this, which no GPU has, so that sums of requests cannot overflow.
const MOST_BYTES: f64 = (1_u64 << 44) as f64;
