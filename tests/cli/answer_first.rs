//! What someone in a hurry reads: the first line, and tables without empty columns.

use crate::support::{MIB, TINY, number};
use crate::{assert_has, report, sweep, tiny};

/// The first line of the table, which Markdown and HTML are checked to lead with too.
#[track_caller]
fn first_line(arguments: &str, status: i32) -> String {
    let written = |format| sweep(&format!("{arguments} --format {format}")).exits(status).stdout;
    let line = written("table").lines().next().unwrap().to_owned();
    assert_eq!(written("markdown").lines().next().unwrap().replace('\\', ""), line);
    assert_has(&written("html"), &[&format!("</h1><div class=\"answer\"><p>{line}</p>")]);
    line
}

fn headings(table: &str) -> Vec<&str> {
    let line = table.lines().find(|line| line.starts_with("batch  ")).unwrap();
    line.split("  ").map(str::trim).filter(|heading| !heading.is_empty()).collect()
}

#[test]
fn a_search_leads_with_the_batch_to_train_with() {
    let found = sweep("--gpu t4 --find-max --format json").exits(0).json();
    let (batch, largest) = (&found["recommended_batch"], &found["max_batch"]);
    let expected = format!("Train with batch {batch} on t4 (estimated). The largest that fits is {largest}.");
    assert_eq!(first_line("--gpu t4 --find-max", 0), expected);
    let range = format!("The size to train with runs from batch {batch} on t4 (estimated) to batch ");
    assert_has(&first_line("--gpu l4,t4 --find-max", 0), &[&range, "on l4 (estimated)."]);
    assert_eq!(
        first_line("--gpu t4 --find-max --vary train.ema=false,true", 0),
        format!("train.ema=false: {expected}")
    );
}

#[test]
fn a_list_and_a_maximized_key_lead_in_the_same_words() {
    assert_eq!(
        first_line("--gpu t4 --batch-sizes 4 8 4096 --effective-batch 32", 0),
        "Train with batch 8 and 4 accumulation steps on t4 (estimated). The largest that fits is 8, of those tried."
    );
    assert_eq!(
        first_line("--gpu t4 --batch-sizes 2 --maximize dataset.image_size=64..256", 0),
        "Train with dataset.image_size=256 at batch 2 on t4 (estimated). The largest that fits is 256, of those tried."
    );
}

#[test]
fn the_reason_the_trials_the_setup_and_the_scope_follow_in_that_order() {
    for format in ["table", "markdown", "html"] {
        let text = sweep(&format!("--gpu t4 --format {format}")).exits(0).stdout;
        let places = ["Train with", "Why 8:", "allocated MiB", "Device", "These figures hold"].map(|it| text.find(it));
        assert!(places[0].is_some() && places.is_sorted(), "{text}");
    }
}

#[test]
fn the_lack_of_an_answer_is_the_first_line() {
    assert!(
        first_line("--gpu t4 --batch-sizes 4096 8192", 1).starts_with("No batch fits on t4 (estimated). Batch 4096")
    );
    assert!(first_line("--gpu t4 --batch-sizes 4096", 1).starts_with("Batch 4096 does not fit on t4 (estimated)."));
    assert!(first_line("--estimate --device cuda", 0).starts_with("There is no answer (estimated): no GPU was named"));
}

#[test]
fn one_size_fits_and_only_programs_are_told_that_it_is_recommended() {
    let asked = "--gpu t4 --batch-sizes 8";
    let found = sweep(&format!("{asked} --format json")).exits(0).json();
    assert_eq!(found["recommended_batch"], 8);
    assert_eq!(sweep(&format!("{asked} --quiet")).exits(0).stdout, "8\n");
    let [needed, limit] = [&found["trials"][0]["needed_bytes"], &found["limit_bytes"]].map(|it| number(it) / MIB);
    let fits = format!("Batch 8 fits on t4 (estimated): it needs {needed} MiB of {limit} MiB");
    assert_eq!(first_line(asked, 0), format!("{fits}."));
    let tight = first_line(&format!("{asked} --reserve {}MiB", limit * 9 / 10 - needed / 2), 0);
    assert_eq!(tight, format!("{fits}, which leaves less headroom than was asked for."));
    for flags in ["--gpu t4", "--gpu t4,l4", "--gpu t4 --vary train.ema=false,true"] {
        for format in ["table", "html"] {
            let text = tiny(&format!("{flags} --batch-sizes 8 --format {format}")).exits(0).stdout;
            let shown = text.rsplit("</style>").next().unwrap().to_lowercase();
            assert!(!shown.contains("recommended") && !shown.contains("train with"), "{shown}");
        }
    }
}

#[test]
fn one_size_is_still_split_for_an_effective_batch() {
    let line = first_line("--gpu t4 --batch-sizes 8 --effective-batch 32", 0);
    assert_has(&line, &["Batch 8 fits on t4", "Train with batch 8 and 4 accumulation steps"]);
}

#[test]
fn empty_columns_are_left_out_for_people_and_kept_for_programs() {
    let written = |format| tiny(&format!("--gpu 16GiB --format {format}")).exits(0).stdout;
    assert_eq!(headings(&written("table")), ["batch", "status", "allocated MiB", "reserved MiB", "share of memory"]);
    assert!(!written("markdown").contains("s/step") && !written("html").contains("s/step"));
    assert_has(&written("csv"), &[",step_seconds,", ",images_per_second,", ",scope,needed_bytes\n"]);
    assert!(report("--gpu 16GiB", 0)["trials"][0].get("step_seconds").is_some());
}

#[test]
fn the_other_commands_lead_with_their_conclusion() {
    for (command, opening) in [
        ("profile --gpu t4", "The peak is"),
        ("leak --stage forward", "No leak in"),
        ("compare --gpu t4 --vary train.ema=false,true", "Smallest:"),
    ] {
        let line = first_line(&format!("{command} {TINY} --batch-sizes 2"), 0);
        assert!(line.starts_with(opening), "{line}");
    }
}
