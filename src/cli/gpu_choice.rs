//! The value of `--gpu`: one GPU, several, those of the cluster, or all that are known.

use std::str::FromStr;

use crate::host::available;
use crate::host::gpus::{self, GpuModel};
use crate::trial::console::say;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum GpuChoice {
    /// At least one, each once, in the order given.
    Named(Vec<GpuModel>),
    All,
}

impl GpuChoice {
    /// `None` if there are several.
    pub fn only(&self) -> Option<&GpuModel> {
        match self {
            Self::Named(gpus) if gpus.len() == 1 => gpus.first(),
            _ => None,
        }
    }

    /// All GPUs come smallest first.
    pub fn gpus(&self) -> Vec<GpuModel> {
        let Self::Named(gpus) = self else {
            let mut gpus = gpus::all();
            gpus.sort_by_key(|gpu| gpu.total_bytes);
            return gpus;
        };
        gpus.clone()
    }
}

impl FromStr for GpuChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let names: Vec<_> = text.split(',').map(str::trim).filter(|name| !name.is_empty()).collect();
        if names.iter().any(|name| name.eq_ignore_ascii_case("all")) {
            return if names.len() == 1 { Ok(Self::All) } else { Err("write either all or a list of GPUs".into()) };
        }
        if matches!(names[..], [name] if name.eq_ignore_ascii_case("slurm")) {
            let gpus = available::of_slurm()?;
            available::unknown_in_slurm().iter().for_each(|problem| say(&format!("warning: {problem}")));
            return Ok(Self::Named(gpus));
        }
        if names.len() <= 1 {
            return Ok(Self::Named(vec![gpus::find(names.first().unwrap_or(&""))?]));
        }
        available::named(text).map(Self::Named)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_keeps_its_order_and_names_each_gpu_once() {
        let gpus = " L4, Tesla T4,l4,".parse::<GpuChoice>().unwrap().gpus();
        assert_eq!(Vec::from_iter(gpus.iter().map(|gpu| &gpu.name)), ["l4", "t4"]);
        assert!("t4,T4".parse::<GpuChoice>().unwrap().only().is_some());
    }

    #[test]
    fn the_entry_that_is_wrong_is_named() {
        assert!("t4,a100".parse::<GpuChoice>().unwrap_err().starts_with("a100: several GPUs"));
        assert!("all,t4".parse::<GpuChoice>().is_err() && ",".parse::<GpuChoice>().is_err());
    }
}
