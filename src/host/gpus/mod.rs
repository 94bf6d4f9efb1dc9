//! The GPUs that `--gpu` knows, and the matching of a name that a user typed to one of them.

pub(crate) mod calibration;

use serde::Deserialize;
use sweep_engine::{OLDEST_ARCHITECTURE, OLDEST_ARCHITECTURE_WITH_BF16, Precision};

use crate::host::overhead::CONTEXT_BYTES;
use crate::host::size::{self, GIB, KIB, MIB};

/// Ampere, the first architecture with bf16 and with PyTorch's FlashAttention.
pub(crate) const AMPERE: u32 = 80;
pub(crate) const HOPPER: u32 = 90;
/// How many GPUs a node is taken to have where Slurm is not asked.
pub(crate) const GPUS_IN_NODE: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct GpuModel {
    pub name: String,
    /// The total memory as CUDA reports it, which is less than `nvidia-smi` shows. A workstation's GPU of Ampere or Ada
    /// has the total with ECC turned on, which takes a sixteenth.
    pub total_bytes: u64,
    /// What CUDA takes of that.
    pub context_bytes: u64,
    pub chip: Chip,
    /// Whether only the memory is known of this GPU, so that the chip is an A100's.
    pub is_chip_assumed: bool,
    /// Where the figure for the total memory comes from.
    pub basis: String,
}

/// The properties by which PyTorch and cuDNN choose their kernels and workspaces.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub(crate) struct Chip {
    /// 90 for sm_90.
    pub architecture: u32,
    pub multiprocessors: u32,
    /// Of each multiprocessor.
    pub shared_memory_bytes: u64,
    pub l2_bytes: u64,
}

impl GpuModel {
    /// A GPU of which only the total memory is known.
    pub fn of_size(total_bytes: u64) -> Self {
        let a100 = all().into_iter().find(|gpu| gpu.name == "a100-80gb").expect("gpus.csv has the A100");
        let name = format!("a GPU of {}", size::show(total_bytes));
        Self { name, total_bytes, is_chip_assumed: true, basis: "given".into(), ..a100 }
    }

    /// Whether it is a part of a GPU, under MIG.
    pub fn is_slice(&self) -> bool {
        self.name.contains("g.")
    }

    /// Whether it is made for servers, and not for desks.
    pub fn is_for_data_centres(&self) -> bool {
        !self.name.starts_with("rtx") && !matches!(self.name.as_str(), "a4000" | "a5000" | "a6000")
    }

    /// With another driver, a GPU of this model reports up to 1% less than the table.
    pub fn least_reported_bytes(&self) -> u64 {
        self.total_bytes - self.total_bytes / 100
    }

    pub fn has(&self, precision: Precision) -> bool {
        self.chip.architecture >= OLDEST_ARCHITECTURE_WITH_BF16 || precision != Precision::Bf16
    }

    /// If the GPU lacks the precision, words that say so after its name.
    pub fn lack_of(&self, precision: Precision) -> Option<String> {
        (!self.has(precision)).then(|| format!("has no {precision}"))
    }

    /// If the GPU is too old for any built-in model, words that say so after its name.
    pub fn too_old_for_engine(&self) -> Option<String> {
        let [own, oldest] = [self.chip.architecture, OLDEST_ARCHITECTURE].map(architecture_name);
        (self.chip.architecture < OLDEST_ARCHITECTURE).then(|| format!("is {own}, and sweep's engine needs {oldest}"))
    }

    /// The GPU that is emulated for this one's whole generation, within which PyTorch picks much the same kernels.
    pub fn stand_in(&self) -> Self {
        let name = match self.chip.architecture {
            ..75 => "v100-32gb",
            75..AMPERE => "t4",
            AMPERE..HOPPER => "a100-80gb",
            HOPPER..100 => "h100-80gb",
            100.. => "b200",
        };
        find(name).expect("gpus.csv has each stand-in")
    }
}

/// For example `sm_90`.
pub(crate) fn architecture_name(architecture: u32) -> String {
    format!("sm_{architecture}")
}

/// The known GPUs, in the order of `gpus.csv`. The user's calibrations replace their rows, or follow them.
pub(crate) fn all() -> Vec<GpuModel> {
    let rows = include_str!("gpus.csv").lines().skip(1);
    let mut gpus: Vec<_> = rows.map(|row| parse_row(row).expect("gpus.csv is well formed")).collect();
    for own in calibration::users().map(calibration::Calibration::gpu) {
        match gpus.iter_mut().find(|gpu| gpu.name == own.name) {
            Some(gpu) => *gpu = own,
            None => gpus.push(own),
        }
    }
    gpus
}

/// The name in our table of the GPU that CUDA calls so, or else a name that can be typed.
pub(crate) fn name_for_calibration(cuda_name: &str) -> String {
    by_name(cuda_name).map_or_else(|| with_dashes(cuda_name), |gpu| gpu.name)
}

fn with_dashes(name: &str) -> String {
    let words = name.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '.');
    words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("-").to_lowercase()
}

fn parse_row(row: &str) -> Option<GpuModel> {
    let cells: Vec<_> = row.split(',').collect();
    let [name, total_mib, architecture, multiprocessors, shared_memory_kib, l2_kib, basis] = cells.try_into().ok()?;
    let chip = Chip {
        architecture: architecture.parse().ok()?,
        multiprocessors: multiprocessors.parse().ok()?,
        shared_memory_bytes: shared_memory_kib.parse::<u64>().ok()? * KIB,
        l2_bytes: l2_kib.parse::<u64>().ok()? * KIB,
    };
    let total_bytes = total_mib.parse::<u64>().ok()? * MIB;
    let (name, basis) = (name.into(), basis.into());
    Some(GpuModel { name, total_bytes, context_bytes: CONTEXT_BYTES, chip, is_chip_assumed: false, basis })
}

/// The chip of a real GPU. If the table lacks its name, another GPU of its architecture stands in.
pub(crate) fn chip_of(name: &str, architecture: Option<u32>) -> Option<Chip> {
    let own_chip = by_name(name).map(|gpu| gpu.chip);
    let Some(architecture) = architecture else { return own_chip };
    let known_chips = own_chip.into_iter().chain(all().into_iter().map(|gpu| gpu.chip));
    let nearest = known_chips.min_by_key(|chip| chip.architecture.abs_diff(architecture))?;
    Some(Chip { architecture, ..nearest })
}

/// The known GPU of this name. Unlike [`find`], it does not take a size for a name.
pub(crate) fn by_name(name: &str) -> Option<GpuModel> {
    find(name).ok().filter(|gpu| !gpu.is_chip_assumed)
}

/// The GPU that `text` names. If `text` is a size such as `45000MiB`, it gives an unnamed GPU with that much memory.
pub(crate) fn find(text: &str) -> Result<GpuModel, String> {
    if let Ok(total_bytes) = size::parse(text) {
        return Ok(GpuModel::of_size(total_bytes));
    }
    if let Some(own) = calibration::users().find(|own| own.name == with_dashes(text)) {
        return Ok(own.gpu());
    }
    let mut matches = match GpuName::parse(text) {
        Some(name) => all().into_iter().filter(|gpu| name.matches(gpu)).collect(),
        None => Vec::new(),
    };
    match matches.len() {
        0 => Err("no such GPU is known; `sweep gpus` lists the names. For any other, give its total memory as CUDA \
                  reports it, which is less than its name says: that is torch.cuda.mem_get_info()[1], or the \
                  \"total capacity\" in an out-of-memory error"
            .into()),
        1 => Ok(matches.remove(0)),
        _ => {
            let names: Vec<_> = matches.iter().map(|gpu| gpu.name.as_str()).collect();
            Err(format!("several GPUs have that name; choose one of {}", names.join(", ")))
        }
    }
}

/// The parts of a name that tell GPUs apart. `NVIDIA A100-SXM4-40GB` has the model `a100` and a nominal 40 GiB.
#[derive(Default)]
struct GpuName {
    model: Option<String>,
    nominal_gib: Option<u64>,
    /// For example `3g.20gb`.
    mig_profile: Option<String>,
}

impl GpuName {
    /// `None` if any word is not understood, so that a `4070 Ti Super` is not taken for a `4070`.
    fn parse(text: &str) -> Option<Self> {
        let mut name = Self::default();
        for word in text.to_lowercase().split(|c: char| !c.is_alphanumeric() && c != '.') {
            let word = word.strip_prefix("rtx").unwrap_or(word);
            // Only an H100 is much slower as a PCIe card. Its MIG slices are taken for those of the other kind.
            if word == "pcie" && name.model.as_deref() == Some("h100") && !text.contains("g.") {
                name.model = Some("h100pcie".into());
            }
            if is_irrelevant(word) || name.is_edition(word) {
                continue;
            }
            if word.contains("g.") {
                name.mig_profile = Some(word.into());
            } else if name.model.is_none() {
                name.model = Some(word.into());
            } else if matches!(word, "ti" | "nvl" | "ada") || name.model.as_deref() == Some("pro") {
                name.model.as_mut()?.push_str(word);
            } else if name.nominal_gib.is_none() {
                let number = word.trim_end_matches(['g', 'i', 'b']);
                name.nominal_gib = Some(number.parse().ok()?);
            } else {
                return None;
            }
        }
        (name.model.is_some() || name.mig_profile.is_some()).then_some(name)
    }

    /// The editions of these two have the same memory and chip. Elsewhere `Max-Q` names a laptop's smaller GPU.
    fn is_edition(&self, word: &str) -> bool {
        match self.model.as_deref() {
            Some("pro6000") => matches!(word, "blackwell" | "server" | "workstation" | "max" | "q" | "edition"),
            Some("b300") => word == "ac",
            _ => false,
        }
    }

    fn matches(&self, gpu: &GpuModel) -> bool {
        let known = Self::parse(&gpu.name).unwrap_or_default();
        let model_matches = self.model.is_none() || self.model == known.model;
        let size_matches = match self.nominal_gib {
            None => true,
            // In the name of a MIG instance, the size is that of the whole GPU.
            Some(_) if self.mig_profile.is_some() => true,
            // CUDA reports up to 12% less than the nominal size.
            Some(gib) => (0.88..=1.0).contains(&(gpu.total_bytes as f64 / GIB as f64 / gib as f64)),
        };
        model_matches && size_matches && self.mig_profile == known.mig_profile
    }
}

/// Whether the word is a brand, a form factor, a type of memory or a unit, none of which tells the known GPUs apart.
fn is_irrelevant(word: &str) -> bool {
    // The size in a GH200's name is that of its processor's memory.
    matches!(word, "" | "nvidia" | "tesla" | "geforce" | "generation" | "pcie" | "mig" | "gb" | "gib")
        || matches!(word, "120gb" | "480gb")
        || word.starts_with("sxm")
        || word.starts_with("hbm")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_gpu_is_found_by_its_own_name() {
        for gpu in all() {
            assert_eq!(find(&gpu.name), Ok(gpu));
        }
    }

    #[test]
    fn names_are_taken_as_people_and_nvidia_smi_write_them() {
        for (text, name) in [
            ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
            ("NVIDIA A100 80GB PCIe", "a100-80gb"),
            ("a100_80", "a100-80gb"),
            ("A100 40 GB", "a100-40gb"),
            ("NVIDIA H100 80GB HBM3", "h100-80gb"),
            ("h100", "h100-80gb"),
            ("NVIDIA H100 PCIe", "h100-pcie"),
            ("Tesla V100-SXM2-32GB", "v100-32gb"),
            ("Tesla T4", "t4"),
            ("t4-16gb", "t4"),
            ("NVIDIA A10G", "a10g"),
            ("NVIDIA GeForce RTX 4090", "rtx4090"),
            ("4090", "rtx4090"),
            ("NVIDIA RTX A6000", "a6000"),
            ("NVIDIA RTX 6000 Ada Generation", "rtx6000-ada"),
            ("NVIDIA GeForce RTX 2080 Ti", "rtx2080-ti"),
            ("2080ti", "rtx2080-ti"),
            ("NVIDIA H100 NVL", "h100-nvl"),
            ("NVIDIA GH200 480GB", "gh200"),
            ("NVIDIA L40", "l40"),
            ("NVIDIA B300 SXM6 AC", "b300"),
            ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtx-pro-6000"),
            ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "rtx-pro-6000"),
            ("rtxpro6000-96gb", "rtx-pro-6000"),
            ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "a100-1g.5gb"),
            ("nvidia_h100_80gb_hbm3_3g.40gb", "h100-3g.40gb"),
        ] {
            assert_eq!(find(text).map(|gpu| gpu.name), Ok(name.into()), "{text}");
        }
    }

    #[test]
    fn an_ambiguous_name_lists_its_choices() {
        assert!(find("a100").unwrap_err().ends_with("one of a100-40gb, a100-80gb"));
        assert!(find("1g.10gb").unwrap_err().ends_with("one of a100-1g.10gb, h100-1g.10gb"));
    }

    #[test]
    fn a_relative_with_other_memory_is_not_taken_for_a_known_gpu() {
        for text in [
            "RTX 4070 Ti Super",
            "H200 NVL",
            "RTX 2080",
            "RTX 6000",
            "NVIDIA RTX PRO 5000 Blackwell",
            "NVIDIA RTX PRO 6000D Blackwell Workstation Edition",
            "RTX 4090 Max-Q",
            "NVIDIA GB300",
            "rtx3080-12gb",
            "rtx3060 8gb",
            "RTX 4090 Laptop GPU",
            "nvidia",
            "",
        ] {
            assert!(find(text).unwrap_err().contains("sweep gpus"), "{text}");
        }
    }

    #[test]
    fn a_workstations_gpu_has_less_than_nvidia_smi_shows_with_ecc() {
        for (name, shown_mib) in [("a4000", 15_352), ("a5000", 23_028), ("a6000", 46_068), ("rtx6000-ada", 46_068)] {
            assert!(find(name).unwrap().total_bytes < shown_mib * MIB, "{name}");
        }
    }

    #[test]
    fn a_size_serves_for_any_gpu() {
        let gpu = find("48GiB").unwrap();
        assert_eq!((gpu.total_bytes, gpu.chip.architecture, gpu.is_chip_assumed), (48 * GIB, AMPERE, true));
    }

    #[test]
    fn a_real_gpu_that_the_table_lacks_keeps_its_own_architecture() {
        let chip = |name, architecture| chip_of(name, architecture).map(|it| (it.architecture, it.multiprocessors));
        assert_eq!(chip("NVIDIA H100 80GB HBM3", Some(90)), Some((90, 132)));
        assert_eq!(chip("Tesla T4", None), Some((75, 40)));
        assert_eq!(chip("NVIDIA GB300", Some(103)), Some((103, 148)));
        assert_eq!(chip("NVIDIA GB300", None), None);
    }
}
