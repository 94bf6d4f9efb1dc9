//! The hook's settings and events, and what becomes of an event that cannot be read.

use serde_json::{Value, json};

use crate::shell;
use crate::support::scripts::{Scratch, log_of};
use crate::support::{assert_has, trial};

/// The trial of a shell script in which `$events` is the path of the events.
fn trial_of(script: &str, status: i32) -> Value {
    let find = r#"folder=${SWEEP_HOOK#*'"trial_folder":"'}; events=${folder%%'"'*}/events"#;
    let report = shell("--batch-sizes 2 --watch 600", &format!("{find}; {script}")).exits(status).json();
    trial(&report, 2).clone()
}

#[test]
fn an_event_that_cannot_be_read_fails_the_trial_and_is_quoted() {
    for (text, then, problem) in [
        (r"junk\n", "sleep 600", "`junk`"),
        (r#"{"pid":1,"event":"own_limit","fraction":NaN}\n"#, "sleep 600", "NaN"),
        (r#"{"pid":1,"event":"news"}\n"#, "exit", "unknown variant `news`"),
        (r#"{"pid":1,"ev{"pid":2,"event":"loaded"}\n"#, "exit", r#"`{"pid":1,"ev{"#),
        (r#"{"pid":1,"ev"#, "exit", "cut short"),
    ] {
        let trial = trial_of(&format!("printf '{text}' >>$events; {then}"), 3);
        assert_eq!(trial["status"], "error");
        assert_has(trial["message"].as_str().unwrap(), &["cannot read its hook's event", problem]);
    }
}

#[test]
fn a_kill_that_cuts_an_event_short_is_reported_as_the_kill() {
    let trial = trial_of(r#"printf '{"pid":1,"ev' >>$events; kill -KILL $$"#, 3);
    assert_has(trial["message"].as_str().unwrap(), &["SIGKILL"]);
}

#[test]
fn a_command_gets_only_the_batch_and_the_settings() {
    let scratch = Scratch::new().with("train.sh", "env | grep -o '^SWEEP_[A-Z_]*' | sort");
    let mut command = scratch.command("--batch-sizes 2", "sh train.sh");
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("SWEEP_")) {
        command.env_remove(name);
    }
    let report = crate::Run::of(&mut command).exits(0).json();
    assert_eq!(log_of(trial(&report, 2)), "SWEEP_BATCH\nSWEEP_HOOK\n");
}

#[test]
#[ignore = "needs Python"]
fn an_event_may_quote_a_name_that_is_not_utf_8() {
    let script = "import os\nfrom sweep_hook import link\nlink.give_up(os.fsdecode(b'caf\\xe9.py'))";
    let report = Scratch::new().with("train.py", script).python("--batch-sizes 2", "train.py").exits(3).json();
    assert_eq!(trial(&report, 2)["message"], json!("caf?.py"));
}
