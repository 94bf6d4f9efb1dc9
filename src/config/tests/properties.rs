use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::*;

#[rustfmt::skip]
const KEYS: &[&str] = &[
    "dataset", "model", "train", "optimizer", "loss", "params", "name", "amp", "precision", "dtype", "ema", "enabled",
    "image_size", "height", "width", "encoder_channels", "stem_channels", "global_ratio", "betas", "beta1", "lr",
    "model.out_channels", "train.amp", "defaults", "_delete_", "<<", "a", "0", "é",
];
#[rustfmt::skip]
const SCALARS: &[&str] = &[
    "0", "1", "8", "-1", "0.5", "1e308", ".inf", "18446744073709551616", "true", "no", "null", "None", "''", "???",
    "bf16", "sgd", "dice", "8x8", "'(1,2)'", "_self_", "'${a}'", "'${model}'", "'${..lr}'", "'${${a}}'", "'${}'",
    "'${oc.select:a,${lr}}'", "'é${a'", "&x 1", "*x", "!!python/tuple [1]", "×",
];
const SYNTAX: &[&str] =
    &[":", " ", "\n", "\t", "-", "[", "]", "{", "}", ",", "'", "\"", "&", "*", "!", "|", "?", "${", "é"];

fn starter_config() -> String {
    crate::config::starter_config(&Catalog::built_in()).unwrap()
}

fn value() -> impl Strategy<Value = String> {
    select(SCALARS).prop_map(String::from).prop_recursive(3, 12, 3, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..4).prop_map(|items| format!("[{}]", items.join(", "))),
            vec((select(KEYS), inner), 0..3).prop_map(|entries| format!("{{{}}}", join(&entries, ", "))),
        ]
    })
}

fn join(entries: &[(&str, String)], separator: &str) -> String {
    entries.iter().map(|(key, value)| format!("{key}: {value}")).collect::<Vec<_>>().join(separator)
}

fn entry() -> impl Strategy<Value = String> {
    (select(&["", "", "+", "~"][..]), vec(select(KEYS), 1..3), value())
        .prop_map(|(prefix, path, value)| format!("{prefix}{}={value}", path.join(".")))
}

/// A refusal is one line that names its place; what is accepted can be printed and read again.
fn check(result: Result<Resolved, String>) {
    match result {
        Ok(resolved) => {
            assert_eq!(resolved.config.segmentation().model.validate(), Ok(()));
            let again = load(&resolved.config_json().to_string(), Request::default());
            assert_eq!(again.map(|again| again.config), Ok(resolved.config));
        }
        Err(message) => {
            assert!(message.starts_with("train.yaml") || message.starts_with("--set: "), "{message}");
            assert!(!message.contains('\n'), "{message}");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_bytes_are_read_or_refused(bytes in vec(any::<u8>(), 0..64)) {
        check(load_files(&[("train.yaml", bytes)], Request::default()));
    }

    #[test]
    fn any_tree_is_read_or_refused(entries in vec((select(KEYS), value()), 0..4), set in vec(entry(), 0..2)) {
        check(load(&format!("num_classes: 1\n{}", join(&entries, "\n")), Request { set, ..Request::default() }));
    }

    #[test]
    fn a_damaged_starter_config_is_read_or_refused(edits in vec((any::<Index>(), 0..8_usize, select(SYNTAX)), 1..4)) {
        let mut bytes = starter_config().into_bytes();
        for (index, length, new) in edits {
            let start = index.index(bytes.len());
            bytes.splice(start..bytes.len().min(start + length), new.bytes());
        }
        check(load_files(&[("train.yaml", bytes)], Request::default()));
    }

    #[test]
    fn any_override_is_read_or_refused(set in vec(prop_oneof![entry(), any::<String>()], 1..3)) {
        check(load(&starter_config(), Request { set, ..Request::default() }));
    }

    #[test]
    fn any_text_is_a_size_or_refused(text in "[0-9xX×*,. ()e_+-]{0,8}") {
        check(load(BASE, sets(&[&format!("dataset.image_size='{text}'")])));
    }
}
