//! Parsers for the values of flags. clap puts the flag and the value before each message.

use std::time::Duration;

use sweep_engine::Precision;

use crate::host::size;
use crate::search::LARGEST_BATCH;

fn count<const MOST: usize>(text: &str) -> Result<usize, String> {
    let count = text.trim().parse().ok().filter(|count| (1..=MOST).contains(count));
    count.ok_or_else(|| format!("write a whole number from 1 to {MOST}"))
}

pub(crate) fn positive(text: &str) -> Result<usize, String> {
    count::<{ u32::MAX as usize }>(text)
}

pub(crate) fn steps(text: &str) -> Result<usize, String> {
    count::<100_000>(text)
}

pub(crate) fn batch(text: &str) -> Result<usize, String> {
    count::<LARGEST_BATCH>(text)
}

pub(super) fn cap(text: &str) -> Result<u64, String> {
    match size::parse(text)? {
        0 => Err("a cap must be above 0; leave the flag out for none".into()),
        bytes => Ok(bytes),
    }
}

pub(super) fn host_memory(text: &str) -> Result<u64, String> {
    match size::parse(text)? {
        0 => Err("it must be above 0; leave the flag out for half of what is free".into()),
        bytes => Ok(bytes),
    }
}

pub(super) fn percent(text: &str) -> Result<f64, String> {
    let percent = text.trim().trim_end_matches('%').parse().ok().filter(|percent| (0.0..100.0).contains(percent));
    percent.ok_or_else(|| "write a percentage from 0 to below 100, such as 10".into())
}

pub(super) fn growth(text: &str) -> Result<f64, String> {
    let percent =
        text.trim().trim_end_matches('%').parse().ok().filter(|percent| (0.0..f64::INFINITY).contains(percent));
    percent.ok_or_else(|| "write a percentage of 0 or more, such as 2".into())
}

pub(crate) fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.trim().parse().ok().filter(|&seconds: &f64| seconds > 0.0 && seconds <= 1e9);
    let duration = seconds.map(Duration::from_secs_f64).filter(|duration| !duration.is_zero());
    duration.ok_or_else(|| "write a number of seconds above 0, such as 60".into())
}

pub(super) fn precision(text: &str) -> Result<Precision, String> {
    match text.to_ascii_lowercase().as_str() {
        "f32" | "fp32" | "float32" => Ok(Precision::F32),
        "f16" | "fp16" | "float16" => Ok(Precision::F16),
        "bf16" | "bfloat16" => Ok(Precision::Bf16),
        _ => Err("choose f32, f16 or bf16".into()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::config::vary::Axis;
    use crate::host::gpus;
    use crate::worker::{Device, Launcher};

    const NEARLY_A_VALUE: &str = concat!(
        r" ?[-+]?([0-9]{0,22}(\.[0-9]{0,12})?([eE]-?[0-9]{1,3})?|nan|inf|cuda:[0-9]{0,22})[%kGé]? ?",
        r#"|[a=,\[\]("' \\-]{0,9}|\PC{0,12}"#
    );

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn any_text_is_refused_or_within_its_range(text in NEARLY_A_VALUE) {
            prop_assert!(batch(&text).ok().is_none_or(|batch| (1..=LARGEST_BATCH).contains(&batch)));
            prop_assert!(percent(&text).ok().is_none_or(|percent| (0.0..100.0).contains(&percent)));
            let time = Duration::from_nanos(1)..=Duration::from_secs(1_000_000_000);
            prop_assert!(seconds(&text).ok().is_none_or(|seconds| time.contains(&seconds)));
            prop_assert_ne!(cap(&text), Ok(0));
            if let Ok(device) = text.parse::<Device>() {
                prop_assert_eq!(device.to_string().parse(), Ok(device));
            }
            // These only have to return.
            let _ = (precision(&text), gpus::find(&text), text.parse::<Axis>(), text.parse::<Launcher>());
        }

        #[test]
        fn a_count_never_wraps(turns in 0..3u128, bits in prop::sample::select(&[32, 64]), rest in 0..200_000u128) {
            let number = (turns << bits) + rest;
            let read = |parse: fn(&str) -> Result<usize, String>| parse(&number.to_string()).ok().map(|n| n as u128);
            let up_to = |most| (1..=most).contains(&number).then_some(number);
            prop_assert_eq!(read(steps), up_to(100_000));
            prop_assert_eq!(read(batch), up_to(LARGEST_BATCH as u128));
            prop_assert_eq!(read(positive), up_to(u32::MAX.into()));
        }
    }
}
