//! The GPUs of the user's cluster, as Slurm's `sinfo` lists them.

use std::process::Command;
use std::sync::LazyLock;

use super::gpus::{self, GpuModel};
use super::size::MIB;

/// One line for each kind of node in each partition: its name, state, time limit, cores, MiB, features and GPUs.
const SINFO: [&str; 3] = ["--noheader", "--exact", "--format=%P|%a|%l|%c|%m|%f|%G"];

static INVENTORY: LazyLock<Result<Inventory, String>> = LazyLock::new(|| {
    let output = Command::new("sinfo").args(SINFO).output().map_err(|error| format!("cannot run sinfo: {error}"))?;
    match output.status.success() {
        true => Ok(Inventory::parse(&String::from_utf8_lossy(&output.stdout))),
        false => Err(format!("sinfo failed: {}", String::from_utf8_lossy(&output.stderr).trim())),
    }
});

/// Which GPUs the cluster's partitions have.
#[derive(Debug, Default)]
pub(crate) struct Inventory {
    pub offers: Vec<Offer>,
    /// Slurm's names of the GPUs that are not in our table, or that several of ours share.
    pub unknown_gpus: Vec<String>,
}

/// The nodes of one partition that have one kind of GPU.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Offer {
    pub gpu: GpuModel,
    pub partition: String,
    pub is_default: bool,
    /// `None` if there is no limit.
    pub most_seconds: Option<u64>,
    /// As in `--gres=gpu:TYPE:1`.
    pub gres_type: Option<String>,
    /// The feature that tells the GPU, where the type does not.
    pub constraint: Option<String>,
    /// These three are of one node.
    pub gpus: usize,
    pub cores: usize,
    pub memory_bytes: u64,
}

/// Runs `sinfo` on the first call, and keeps its answer.
pub(crate) fn inventory() -> Result<&'static Inventory, &'static str> {
    INVENTORY.as_ref().map_err(String::as_str)
}

impl Inventory {
    /// Each once, smallest first.
    pub fn gpus(&self) -> Vec<GpuModel> {
        let mut gpus: Vec<_> = self.offers.iter().map(|offer| offer.gpu.clone()).collect();
        gpus.sort_by_key(|gpu| (gpu.total_bytes, gpu.name.clone()));
        gpus.dedup();
        gpus
    }

    pub fn parse(text: &str) -> Self {
        let mut inventory = Self::default();
        for line in text.lines() {
            let cells: Vec<_> = line.split('|').map(str::trim).collect();
            let [partition, "up", limit, cores, memory_mib, features, resources] = cells[..] else { continue };
            for (gres_type, count) in gpus_in(resources) {
                let Some((gpu, constraint)) = identify(gres_type, features) else {
                    let name = gres_type.map_or(format!("those of partition {partition}"), Into::into);
                    inventory.unknown_gpus.extend((!inventory.unknown_gpus.contains(&name)).then_some(name));
                    continue;
                };
                inventory.offers.push(Offer {
                    gpu,
                    partition: partition.trim_end_matches('*').into(),
                    is_default: partition.ends_with('*'),
                    most_seconds: seconds_of(limit),
                    gres_type: gres_type.map(Into::into),
                    constraint: constraint.map(Into::into),
                    gpus: count,
                    cores: cores.trim_end_matches('+').parse().unwrap_or(0),
                    memory_bytes: memory_mib.trim_end_matches('+').parse().unwrap_or(0) * MIB,
                });
            }
        }
        inventory
    }
}

/// The types and counts in a list such as `gpu:a100:4(S:0,1),shard:8`.
fn gpus_in(resources: &str) -> impl Iterator<Item = (Option<&str>, usize)> {
    resources.split(',').filter_map(|resource| match resource.split('(').next()?.split(':').collect::<Vec<_>>()[..] {
        ["gpu", count] => Some((None, count.parse().ok()?)),
        ["gpu", gres_type, count] => Some((Some(gres_type), count.parse().ok()?)),
        _ => None,
    })
}

/// Clusters name a GPU in its type, in a feature of the node, or in both, as with `a100` and `80gb`. This also returns
/// the feature that it took.
fn identify<'a>(gres_type: Option<&str>, features: &'a str) -> Option<(GpuModel, Option<&'a str>)> {
    let by_feature = |feature: &'a str| {
        let name = feature.trim_start_matches("gpu").trim_start_matches(['_', '-']);
        let gpu = gres_type.and_then(|it| gpus::by_name(&format!("{it} {name}"))).or_else(|| gpus::by_name(name))?;
        // A node may have GPUs of two types, and a feature for only one of them.
        let model = gpu.name.split('-').next()?.trim_start_matches("rtx");
        gres_type.is_none_or(|it| it.to_lowercase().contains(model)).then_some((gpu, Some(feature)))
    };
    gres_type.and_then(gpus::by_name).map(|gpu| (gpu, None)).or_else(|| features.split(',').find_map(by_feature))
}

/// sinfo writes `minutes:seconds`, `hours:minutes:seconds` or `days-hours:minutes:seconds`, or else `infinite`.
fn seconds_of(limit: &str) -> Option<u64> {
    let (days, clock) = limit.split_once('-').unwrap_or(("0", limit));
    let seconds = clock.split(':').try_fold(0, |sum, part| Some(60 * sum + part.parse::<u64>().ok()?))?;
    Some(days.parse::<u64>().ok()? * 86_400 + seconds)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gpus_are_told_by_their_type_or_by_a_feature() {
        let inventory = Inventory::parse(
            "short*|up|30:00|32|191000|(null)|gpu:tesla_t4:4(S:0,1),shard:8\n\
             long|up|2-12:00:00|64+|515000+|intel,80gb|gpu:a100:8\n\
             plain|up|infinite|16|64000|ib,gpu_l40s|gpu:2\n\
             mig|up|4:00:00|16|64000|(null)|gpu:nvidia_h100_80gb_hbm3_3g.40gb:2,gpu:mi250:1\n\
             vague|up|4:00:00|16|64000|t4|gpu:a100:2\n\
             closed|down|4:00:00|16|64000|(null)|gpu:h200:8\n\
             cpu|up|4:00:00|16|64000|(null)|(null)\n",
        );
        let offers =
            inventory.offers.iter().map(|it| (&*it.gpu.name, it.gpus, it.most_seconds, it.constraint.as_deref()));
        let expected = [
            ("t4", 4, Some(1800), None),
            ("a100-80gb", 8, Some(216_000), Some("80gb")),
            ("l40s", 2, None, Some("gpu_l40s")),
            ("h100-3g.40gb", 2, Some(14_400), None),
        ];
        assert_eq!(Vec::from_iter(offers), expected);
        assert_eq!(inventory.unknown_gpus, ["mi250", "a100"]);
        let first = &inventory.offers[0];
        assert_eq!((&*first.partition, first.is_default, inventory.offers[1].cores), ("short", true, 64));
    }
}
