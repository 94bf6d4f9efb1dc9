//! Works out which GPUs or MIG slices `CUDA_VISIBLE_DEVICES` stands for.
//!
//! To NVML, an index and a `GPU-` UUID always mean a whole GPU. To CUDA, on a GPU in MIG mode they mean one of its
//! slices. So a slice is named by its own UUID here, and the command is given that name too: what sweep reads is then
//! what the command uses.

#[derive(Default)]
pub(super) struct PhysicalGpu {
    pub uuid: String,
    /// In MIG mode, the UUIDs of the slices that this process may use.
    pub slices: Option<Vec<String>>,
}

/// One thing that CUDA can run on.
struct Choice<'a> {
    /// A name that means it to both NVML and CUDA.
    name: String,
    gpu_uuid: &'a str,
}

/// The names of what the command may use. `variable` is `CUDA_VISIBLE_DEVICES`, and `ordinal` is the N of `cuda:N`.
pub(super) fn select(gpus: &[PhysicalGpu], variable: Option<&str>, ordinal: usize) -> Vec<String> {
    let choices = choices(gpus);
    let mut names: Vec<String> = match variable {
        Some(list) => list.split(',').map_while(|name| resolve(name.trim(), &choices)).collect(),
        // Left to itself, CUDA uses a slice wherever there is one.
        None if choices.iter().any(|choice| is_slice(&choice.name)) => {
            choices.into_iter().map(|choice| choice.name).filter(|name| is_slice(name)).collect()
        }
        None => choices.into_iter().map(|choice| choice.name).collect(),
    };
    if ordinal > 0 {
        names = names.into_iter().skip(ordinal).take(1).collect();
    }
    names
}

fn choices(gpus: &[PhysicalGpu]) -> Vec<Choice<'_>> {
    let mut choices = Vec::new();
    for (index, gpu) in gpus.iter().enumerate() {
        let names = gpu.slices.clone().unwrap_or_else(|| vec![index.to_string()]);
        choices.extend(names.into_iter().map(|name| Choice { name, gpu_uuid: &gpu.uuid }));
    }
    choices
}

/// `None` for a name that CUDA would not know, at which it stops reading the list.
fn resolve(name: &str, choices: &[Choice]) -> Option<String> {
    if let Ok(index) = name.parse::<usize>() {
        return choices.get(index).map(|choice| choice.name.clone());
    }
    // CUDA takes the first characters of a UUID for the whole.
    let is_named = |choice: &&Choice| choice.name.starts_with(name) || choice.gpu_uuid.starts_with(name);
    let is_uuid = name.starts_with("GPU-") || is_slice(name);
    match choices.iter().find(is_named) {
        _ if !is_uuid => None,
        Some(choice) if is_slice(&choice.name) => Some(choice.name.clone()),
        Some(choice) => Some(choice.gpu_uuid.into()),
        // NVML may still know it, as it does the older form MIG-GPU-<UUID>/<instance>/<instance>.
        None => Some(name.into()),
    }
}

fn is_slice(name: &str) -> bool {
    name.starts_with("MIG-")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gpu(uuid: &str, slices: Option<&[&str]>) -> PhysicalGpu {
        PhysicalGpu { uuid: uuid.into(), slices: slices.map(|names| names.iter().map(|&name| name.into()).collect()) }
    }

    #[test]
    fn a_slice_is_read_and_not_its_parent_however_it_is_named() {
        let gpus = [gpu("GPU-aaaa", Some(&["MIG-a1a1", "MIG-a2a2"])), gpu("GPU-bbbb", Some(&["MIG-b1b1"]))];
        let first = |variable, ordinal| select(&gpus, variable, ordinal).into_iter().next();
        for (variable, ordinal, slice) in [
            (None, 0, "MIG-a1a1"),
            (None, 2, "MIG-b1b1"),
            (Some("0"), 0, "MIG-a1a1"),
            (Some("1"), 0, "MIG-a2a2"),
            (Some("GPU-bbbb"), 0, "MIG-b1b1"),
            (Some("MIG-a2a2"), 0, "MIG-a2a2"),
            (Some("MIG-a2"), 0, "MIG-a2a2"),
            (Some("0, MIG-b1b1"), 1, "MIG-b1b1"),
        ] {
            assert_eq!(first(variable, ordinal).as_deref(), Some(slice), "{variable:?}");
        }
        assert_eq!(first(Some("3"), 0), None);
    }

    #[test]
    fn a_gpu_in_mig_mode_is_never_used_whole() {
        assert_eq!(select(&[gpu("GPU-aaaa", Some(&[]))], None, 0), Vec::<String>::new());
        let mixed = [gpu("GPU-aaaa", None), gpu("GPU-bbbb", Some(&["MIG-b1b1"]))];
        assert_eq!(select(&mixed, None, 0), ["MIG-b1b1"]);
        assert_eq!(select(&mixed, Some("0"), 0), ["0"]);
    }

    #[test]
    fn whole_gpus_keep_their_order_and_the_list_ends_at_an_unknown_name() {
        let gpus = [gpu("GPU-aaaa", None), gpu("GPU-bbbb", None)];
        assert_eq!(select(&gpus, None, 0), ["0", "1"]);
        assert_eq!(select(&gpus, Some("1,0"), 1), ["0"]);
        assert_eq!(select(&gpus, Some("GPU-b,-1,0"), 0), ["GPU-bbbb"]);
        assert_eq!(select(&gpus, Some(""), 0), Vec::<String>::new());
    }
}
