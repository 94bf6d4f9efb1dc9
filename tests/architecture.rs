//! The folders of src/ import only from those that ARCHITECTURE.md lists below them.

use std::fs;
use std::path::{Path, PathBuf};

/// The folders in the order of the page's table, whose rows begin with "| `src/NAME/` |".
fn documented_folders() -> Vec<String> {
    let page = fs::read_to_string("ARCHITECTURE.md").unwrap();
    let folder_of = |row: &str| Some(row.strip_prefix("| `src/")?.split_once("/` |")?.0.to_owned());
    page.lines().filter_map(folder_of).collect()
}

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

#[test]
fn the_page_lists_every_folder() {
    let mut documented = documented_folders();
    documented.extend(["lib.rs".into(), "main.rs".into()]);
    documented.sort();
    let entries = fs::read_dir("src").unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut present: Vec<_> = entries.collect();
    present.sort();
    assert_eq!(documented, present);
}

#[test]
fn every_import_points_down() {
    let folders = documented_folders();
    let is_rust = |file: &PathBuf| file.extension().is_some_and(|extension| extension == "rs");
    for (level, folder) in folders.iter().enumerate() {
        for file in files_under(&Path::new("src").join(folder)).into_iter().filter(is_rust) {
            let source = fs::read_to_string(&file).unwrap();
            for path in source.split("crate::").skip(1) {
                let name = path.split(|letter: char| !letter.is_alphanumeric() && letter != '_').next().unwrap();
                assert!(folders[level..].iter().any(|below| below == name), "{} uses crate::{name}", file.display());
            }
        }
    }
}
