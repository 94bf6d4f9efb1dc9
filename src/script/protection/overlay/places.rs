//! The folders in which a script is likely to write.

use std::collections::BTreeSet;
use std::env;
use std::path::{Path, PathBuf};

use crate::script::protection::folders::{self, is_writable, resolve};

/// Every folder in it exists, is writable, and has a path without symbolic links.
#[derive(Clone)]
pub(super) struct Places {
    /// The working, home and temporary folders. An overlay that does not take writes there is of no use.
    pub essential: BTreeSet<PathBuf>,
    /// Those, and the folders that the command's words and the environment name.
    pub likely: BTreeSet<PathBuf>,
}

impl Places {
    /// Looking at a path also makes an automounter mount it, which cannot happen from inside the trial.
    pub fn find(working_folder: &Path, command: &[String]) -> Self {
        let essential = [Some(working_folder.to_owned()), folders::home(), Some(env::temp_dir())];
        let essential: BTreeSet<_> = essential.iter().flatten().filter_map(|path| writable_folder_of(path)).collect();

        // A path may follow an equals sign, as in `--out=/scratch/run` and Hydra's `out=/scratch/run`.
        let words = command.iter().flat_map(|word| word.split('=')).map(PathBuf::from);
        let variables = env::vars_os().map(|(_, value)| PathBuf::from(value)).filter(|path| path.is_absolute());
        let named = words.chain(variables).chain(["/", "/tmp", "/var/tmp"].map(PathBuf::from));
        let mut likely = essential.clone();
        likely.extend(named.filter_map(|path| writable_folder_of(&path)));
        Self { essential, likely }
    }
}

/// The nearest existing folder at or above `path`, if the user may write in it.
fn writable_folder_of(path: &Path) -> Option<PathBuf> {
    let resolved = resolve(path);
    let folder = resolved.ancestors().find(|ancestor| ancestor.is_dir())?;
    is_writable(folder).then(|| folder.to_owned())
}
