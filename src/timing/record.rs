//! Plays the ops of a step, or of work such as a validation, on the host's clock and the GPU's, and adds the time of
//! the collectives.

use serde::{Deserialize, Serialize};

use super::op::{HostMemory, Op, Tensor};
use super::prices::{Price, Prices};
use crate::host::gpus::GPUS_IN_NODE;

/// These make the host wait for the GPU.
const READING_BACK: [&str; 9] = [
    "synchronize",
    "_local_scalar_dense",
    "nonzero",
    "masked_select",
    "equal",
    "allclose",
    "_unique2",
    "unique_dim",
    "bincount",
];
/// An op of any other namespace than these and aten is an extension's.
const OWN_NAMESPACES: [&str; 2] = ["inductor", "prims"];
/// The time from the GPU's last kernel until the host has its result.
const READ_BACK_SECONDS: f64 = 10e-6;
/// The further repeats of a stretch take as long as the last of these.
const PLAYED_REPEATS: usize = 3;
/// A collective passes through each rank in turn.
const HOP_SECONDS: f64 = 5e-6;
/// The bus bandwidth that is assumed for a collective whose ranks lie on several nodes.
const BYTES_PER_SECOND_BETWEEN_NODES: f64 = 100e9;

/// By what each kind of price is multiplied at the low end of a range, in the estimate, and at the high end.
const OF_SUBSTITUTE: [f64; 3] = [0.8, 1.0, 2.0];
/// An extension is priced by its bytes alone, and is written because its work is more than a pass over them.
const OF_EXTENSION: [f64; 3] = [1.0, 3.0, 10.0];
/// The host that will train is not the one that was measured, and two measured hosts differed by half.
const OF_HOST: [f64; 3] = [0.6, 1.0, 1.7];
/// The GPU decides a step of which it is busy for this share.
const BUSY_SHARE: f64 = 0.8;
/// Nine in ten such steps stay within these factors of their estimate on three hosts, so the host widens no range further.
const OF_BUSY_GPU: [f64; 2] = [0.75, 1.25];
const OF_LINKS: [f64; 3] = [0.7, 1.0, 2.0];
/// The bytes that are written in a second: to a local SSD, to a cluster's file system, and to a busy one.
const WRITING_RATES: [f64; 3] = [2e9, 500e6, 100e6];
/// The share of the shorter of the links' and the GPU's time that is not hidden behind the other.
const NOT_OVERLAPPED: [f64; 3] = [0.0, 0.25, 0.6];

/// The ops of a step or of other work, as hook/sweep_hook/timing/records.py lists them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct OpRecord {
    /// Each that differs from the others.
    ops: Vec<Op>,
    stretches: Vec<Stretch>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Stretch {
    /// Indices of the record's ops.
    ops: Vec<usize>,
    repeats: usize,
}

/// How many workers a loader has, and how fast they are.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Feed {
    pub workers: usize,
    /// What one of them takes on this machine for the batches of a record.
    pub seconds: f64,
}

/// What a step spends most of its time waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Bound {
    Gpu,
    Host,
    Network,
    Loader,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Time {
    pub seconds: f64,
    pub range: [f64; 2],
    pub bound: Bound,
    /// How many workers would keep the loader from holding it up. `None` if it does not.
    pub workers_needed: Option<usize>,
}

/// What an op does to the clocks, in seconds.
#[derive(Clone, Copy, Debug, Default)]
struct Effect {
    price: Price,
    on_links: f64,
    /// The part of the host's time in which it builds a batch itself.
    loading: f64,
    written_bytes: f64,
    is_extension: bool,
    waits: bool,
}

/// When the host and the GPU are next free, and how long each part has been busy.
#[derive(Clone, Copy, Debug, Default)]
struct Clocks {
    host: f64,
    gpu: f64,
    on_gpu: f64,
    on_links: f64,
    loading: f64,
}

impl Clocks {
    /// `end` is 0 at the low end of a range, 1 in the estimate and 2 at the high end.
    fn play(&mut self, effect: &Effect, of_gpu: f64, end: usize) {
        let Price { on_gpu, by_substitute, on_host } = effect.price;
        let of_substitute = if effect.is_extension { OF_EXTENSION } else { OF_SUBSTITUTE };
        let on_gpu = of_gpu * (on_gpu + (of_substitute[end] - 1.0) * by_substitute);
        // An op's first kernel runs while the host launches its others.
        let launched = self.host + OF_HOST[end] * on_host + effect.written_bytes / WRITING_RATES[end];
        if on_gpu > 0.0 {
            self.gpu = (self.now() + on_gpu).max(launched);
        }
        self.host = launched;
        if effect.waits {
            self.host = self.now() + READ_BACK_SECONDS;
        }
        self.on_gpu += on_gpu;
        self.on_links += OF_LINKS[end] * effect.on_links;
        self.loading += OF_HOST[end] * effect.loading;
    }

    fn now(&self) -> f64 {
        self.gpu.max(self.host)
    }

    /// After so many more rounds like the one that began at `earlier`.
    fn continued(self, earlier: Self, rounds: usize) -> Self {
        let later = |of: fn(&Self) -> f64| of(&self) + (of(&self) - of(&earlier)) * rounds as f64;
        Self {
            host: later(|it| it.host),
            gpu: later(|it| it.gpu),
            on_gpu: later(|it| it.on_gpu),
            on_links: later(|it| it.on_links),
            loading: later(|it| it.loading),
        }
    }
}

impl OpRecord {
    /// The same step if it went through so many times as many batches before its update.
    pub fn accumulated(&self, times: usize) -> Self {
        let is_mark = |index: &usize| self.ops.get(*index).is_some_and(|op| op.name == "end of backward");
        let mut stretches = self.stretches.clone();
        if let Some(last) = stretches.iter().rposition(|stretch| stretch.ops.iter().any(is_mark)) {
            let Stretch { ops, repeats } = &mut stretches[last];
            let start = ops.iter().rposition(is_mark).unwrap_or(0);
            let update = Stretch { ops: ops.split_off(start), repeats: *repeats };
            stretches[..=last].iter_mut().for_each(|stretch| stretch.repeats *= times);
            stretches.insert(last + 1, update);
        }
        Self { ops: self.ops.clone(), stretches }
    }

    pub fn time(&self, prices: &Prices, feed: Option<Feed>) -> Time {
        let effects: Vec<_> = self.ops.iter().map(|op| effect_of(op, prices)).collect();
        let mut played = [0, 1, 2].map(|end| self.play(&effects, prices.factors()[end], end));
        let (unfed, Clocks { on_gpu, on_links, loading, .. }) = played[1];
        if on_gpu >= BUSY_SHARE * unfed
            && on_links == 0.0
            && loading == 0.0
            && !effects.iter().any(|it| it.is_extension)
        {
            let [low, high] = [0, 2].map(|end| played[end].1.on_gpu / on_gpu);
            played[0].0 = played[0].0.max(unfed * low.min(OF_BUSY_GPU[0]));
            played[2].0 = played[2].0.min(unfed * high.max(OF_BUSY_GPU[1]));
        }
        let [low, seconds, high] = [0, 1, 2].map(|end| match (feed, played[end].0) {
            (None, unfed) => unfed,
            (Some(Feed { workers: 0, seconds }), unfed) => unfed + OF_HOST[end] * seconds,
            (Some(Feed { workers, seconds }), unfed) => unfed.max(OF_HOST[end] * seconds / workers as f64),
        });

        let bound = match () {
            _ if seconds > unfed || loading > unfed / 2.0 => Bound::Loader,
            _ if on_links > on_gpu && on_links > unfed / 2.0 => Bound::Network,
            _ if on_gpu + NOT_OVERLAPPED[1] * on_links >= BUSY_SHARE * unfed => Bound::Gpu,
            _ => Bound::Host,
        };
        let loading_seconds = loading + feed.map_or(0.0, |feed| feed.seconds);
        let workers_needed = (loading_seconds / (unfed - loading).max(on_gpu)).ceil() as usize;
        let workers_needed = Some(workers_needed).filter(|_| bound == Bound::Loader);
        Time { seconds, range: [low, high], bound, workers_needed }
    }

    /// The seconds of the second of two rounds, since the host may begin a step while the GPU is busy with the last.
    fn play(&self, effects: &[Effect], of_gpu: f64, end: usize) -> (f64, Clocks) {
        let (mut clocks, mut start) = (Clocks::default(), 0.0);
        for _ in 0..2 {
            (start, clocks) = (clocks.now(), Clocks { host: clocks.host, gpu: clocks.gpu, ..Clocks::default() });
            for Stretch { ops, repeats } in &self.stretches {
                let mut earlier = clocks;
                for _ in 0..PLAYED_REPEATS.min(*repeats) {
                    earlier = clocks;
                    ops.iter().filter_map(|&index| effects.get(index)).for_each(|it| clocks.play(it, of_gpu, end));
                }
                clocks = clocks.continued(earlier, repeats.saturating_sub(PLAYED_REPEATS));
            }
        }
        let exposed = NOT_OVERLAPPED[end] * clocks.on_links.min(clocks.on_gpu);
        ((clocks.now() - start).max(clocks.on_links) + exposed, clocks)
    }
}

fn effect_of(op: &Op, prices: &Prices) -> Effect {
    if op.name.starts_with("c10d::") {
        let price = prices.of_op(&Op::default());
        return Effect { price, on_links: collective_seconds(op, prices), ..Effect::default() };
    }
    let timed_on_host = op.number("nanoseconds") as f64 / 1e9;
    let price = prices.of_op(op);
    let is_copy = matches!(op.name.as_str(), "_to_copy" | "copy_");
    let blocks = |tensor: &Tensor| tensor.host.is_some_and(|it| it == HostMemory::Pageable || !op.flag("non_blocking"));
    let is_masked = op.name.starts_with("index") && op.inputs.iter().skip(1).any(|it| it.element_type == "bool");
    Effect {
        price: Price { on_host: price.on_host.max(timed_on_host), ..price },
        on_links: 0.0,
        loading: if op.name == "load" { timed_on_host } else { 0.0 },
        written_bytes: op.number("bytes") as f64,
        is_extension: op.name == "extension"
            || op.name.split_once("::").is_some_and(|(it, _)| !OWN_NAMESPACES.contains(&it)),
        waits: READING_BACK.contains(&op.name.as_str()) || is_masked || (is_copy && op.tensors().any(blocks)),
    }
}

/// In a ring each rank passes on all but its own part of the data, and an all-reduce goes round twice.
fn collective_seconds(op: &Op, prices: &Prices) -> f64 {
    let bytes_of = |name: &str| op.inputs.iter().filter(|it| it.name == name).map(Tensor::bytes).sum::<f64>();
    let bytes = op.inputs.iter().map(|tensor| bytes_of(&tensor.name)).fold(0.0, f64::max);
    let ranks = op.number("ranks").max(1) as f64;
    let rounds = if op.name.contains("allreduce") { 2.0 } else { 1.0 };
    // A GPU that only its user's calibration describes is taken to have PCIe 4.
    let within_node = prices.link_bytes_per_second.unwrap_or(15e9);
    let rate = if ranks > GPUS_IN_NODE as f64 { within_node.min(BYTES_PER_SECOND_BETWEEN_NODES) } else { within_node };
    rounds * (ranks - 1.0) * (bytes / ranks / rate + HOP_SECONDS)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::host::gpus;

    fn product(side: usize) -> Value {
        let matrix = json!({"type": "bfloat16", "shape": [side, side]});
        json!({"name": "mm", "inputs": [matrix, matrix], "outputs": [matrix]})
    }

    fn time_of(gpu: &str, ops: &[Value], feed: Option<Feed>) -> Time {
        let stretches = [json!({"ops": Vec::from_iter(0..ops.len()), "repeats": 10})];
        let record: OpRecord = serde_json::from_value(json!({"ops": ops, "stretches": stretches})).unwrap();
        record.time(&Prices::of(&gpus::find(gpu).unwrap()).unwrap().unwrap(), feed)
    }

    #[test]
    fn the_slowest_of_the_gpu_the_host_the_loader_and_the_links_decides() {
        let bound = |ops: &[Value], feed| time_of("h100-80gb", ops, feed).bound;
        let gradients = json!({"name": "tensors", "type": "float32", "shape": [1 << 28]});
        let all_reduce = json!({"name": "c10d::allreduce_", "inputs": [gradients], "options": {"ranks": [8]}});
        assert_eq!(bound(&[product(8192)], None), Bound::Gpu);
        assert_eq!(bound(&[product(64)], None), Bound::Host);
        assert_eq!(bound(&[product(4096), all_reduce], None), Bound::Network);
        assert_eq!(bound(&[product(8192)], Some(Feed { workers: 2, seconds: 1.0 })), Bound::Loader);
    }

    #[test]
    fn work_on_the_host_is_hidden_behind_the_gpus_unless_the_host_reads_back() {
        let alone = time_of("h100-80gb", &[product(8192)], None).seconds;
        let on_host = json!({"name": "host", "options": {"nanoseconds": [1_000_000]}});
        let mut ops = vec![product(8192), on_host];
        assert!(time_of("h100-80gb", &ops, None).seconds < 1.01 * alone);
        ops.insert(1, json!({"name": "synchronize"}));
        assert!(time_of("h100-80gb", &ops, None).seconds > alone + 0.01);
    }

    #[test]
    fn a_large_product_goes_by_the_data_sheet_and_a_scaled_gpu_has_a_wider_range() {
        let [h100, a100] = ["h100-80gb", "a100-80gb"].map(|gpu| time_of(gpu, &[product(8192)], None));
        let tflops = |time: &Time| 10.0 * 2.0 * 8192_f64.powi(3) / time.seconds / 1e12;
        assert!(
            (550.0..800.0).contains(&tflops(&h100)) && (220.0..300.0).contains(&tflops(&a100)),
            "{h100:?} {a100:?}"
        );
        let width = |time: &Time| time.range[1] / time.range[0];
        assert!(width(&h100) < 1.25 / 0.75 && (2.0..3.0).contains(&width(&a100)));
    }
}
