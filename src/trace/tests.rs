use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::*;
use crate::host::size::MIB;

/// A trace in which each number is a request of so many MiB, or if negative the release of the latest of that size.
fn trace_of(mib: &[i64]) -> Trace {
    let mut trace = Trace::default();
    for &mib in mib {
        let bytes = mib.unsigned_abs() * MIB;
        if mib > 0 {
            trace.events.push(Event::Allocate(trace.requests.len() as u32));
            trace.requests.push(Request { bytes, stream: 0, is_workspace: false });
        } else {
            trace.events.push(Event::Free(trace.requests.iter().rposition(|it| it.bytes == bytes).unwrap() as u32));
        }
    }
    trace
}

fn read(entries: Value, limit_mib: u64, allocated_mib: u64, workspaces: &[u64]) -> Option<Trace> {
    let history: History = serde_json::from_value(entries).unwrap();
    history.trace(
        "2.11.0+cu130",
        limit_mib * MIB,
        allocated_mib * MIB,
        &BTreeSet::from_iter(workspaces.iter().copied()),
    )
}

#[test]
fn a_cache_that_can_be_given_back_is_not_needed_and_one_that_a_small_block_pins_is() {
    let unpinned = trace_of(&[100, -100, 200]);
    assert_eq!((unpinned.reserved_under(u64::MAX), unpinned.needed_bytes(300 * MIB)), (Some(300 * MIB), 200 * MIB));
    assert_eq!(trace_of(&[100, -100, 12, 200]).needed_bytes(300 * MIB), 300 * MIB);
}

#[test]
fn a_history_gives_its_workspaces_its_emptied_caches_and_what_came_after_it() {
    let (small, large) = (100 * MIB, 200 * MIB);
    let entries = json!([
        ["segment_alloc", 1, small, 0],
        ["alloc", 1, small, 0],
        ["free_completed", 1, small, 0],
        ["segment_free", 1, small, 0],
        ["segment_alloc", 2, large, 0],
        ["alloc", 2, large, 0]
    ]);
    let emptied = read(entries.clone(), 1000, 200, &[small]).unwrap();
    assert!(emptied.events.contains(&Event::EmptyCache) && emptied.requests[0].is_workspace);
    let under_pressure = read(entries, 250, 210, &[]).unwrap();
    assert!(!under_pressure.events.contains(&Event::EmptyCache) && !under_pressure.requests[0].is_workspace);
    assert_eq!(under_pressure.needed_bytes(250 * MIB), 210 * MIB);
}

#[test]
fn a_block_that_another_stream_uses_is_reserved_but_not_needed() {
    let (first, second) = (100 * MIB, 90 * MIB);
    let start =
        [json!(["segment_alloc", 1, first, 0]), json!(["alloc", 1, first, 0]), json!(["free_requested", 1, first, 0])];
    let end = [json!(["segment_alloc", 2, second, 0]), json!(["alloc", 2, second, 0])];
    let wait = [json!(["free_completed", 1, first, 0]), json!(["segment_free", 1, first, 0])];
    let with_room = read(json!([&start[..], &end].concat()), 1000, 100, &[]).unwrap();
    let under_pressure = read(json!([&start[..], &wait, &end].concat()), 150, 100, &[]).unwrap();
    for trace in [with_room, under_pressure] {
        assert_eq!((trace.reserved_under(u64::MAX), trace.need()), (Some(first + second), Some(first)));
    }
}

#[test]
fn an_allocator_that_reserved_otherwise_than_the_model_gives_no_trace() {
    let entries = json!([["segment_alloc", 1, 128 * MIB, 0], ["alloc", 1, 100 * MIB, 0]]);
    assert_eq!(read(entries, 1000, 128, &[]), None);
}

#[test]
fn requests_grow_by_their_own_laws_also_past_a_passage_that_one_trace_lacks() {
    let at = |size: i64, passage: &[i64]| {
        trace_of(
            &[&[64, 3 * size, 50 + size, size * size, 7, 7, 7, 7], passage, &[32, 2 * size, 16, 5 * size]].concat(),
        )
    };
    let (far, near) = (at(13, &[]), at(20, &[9; 12]));
    let expected = at(40, &[18; 12]);
    assert_eq!(Growth::between(&near, 20, &far, 13, true).trace_at(40), expected);
    let from_one = Growth::of_batch(&trace_of(&[64, 39, 32, 10, -10, -32, -39]), 13).trace_at(26);
    assert_eq!(from_one, trace_of(&[64, 78, 32, 20, -20, -32, -78]));
}

#[test]
fn traces_that_do_different_things_are_not_paired() {
    let (far, near) = (trace_of(&[13, 64, 1, 26, 2]), trace_of(&[64, 500, 300, 700, 900, 1100]));
    let expected = trace_of(&[64, 1000, 600, 1400, 1800, 2200]);
    assert_eq!(Growth::between(&near, 100, &far, 13, true).trace_at(200), expected);
}

#[test]
fn a_block_that_came_in_a_pause_lies_where_one_of_its_size_went() {
    let (activation, gradient, validation) = (100 * MIB, 12 * MIB, 200 * MIB);
    let entries = json!([
        ["alloc", 1, activation, 0],
        ["free_completed", 1, activation, 0],
        ["alloc", 2, gradient, 0],
        ["went", 2, gradient, 0],
        ["came", 3, gradient, 0],
        ["alloc", 4, validation, 0],
        ["free_completed", 3, gradient, 0]
    ]);
    let history: History = serde_json::from_value(entries).unwrap();
    let trace = history.unchecked_trace("2.11.0", u64::MAX, 0, &BTreeSet::new()).unwrap();
    assert_eq!(trace, trace_of(&[100, -100, 12, 200, -12]));
}

#[test]
fn repeated_passages_renew_what_they_replace_and_keep_the_rest_once() {
    // After a step that leaves a gradient of 12: a validation that also keeps 14, and a step.
    let mut trace = trace_of(&[12, 200, -200, 14, -12, 12, -12]);
    trace.events.insert(6, Event::EndOfPassage);
    trace.events.insert(1, Event::EndOfPassage);
    let mut repeated = trace.with_repeats(1..2, 2);
    repeated.events.retain(|event| *event != Event::EndOfPassage);
    let again = [200, -200, -12, 12];
    assert_eq!(repeated, trace_of(&[&[12, 200, -200, 14, -12, 12][..], &again, &again, &[-12]].concat()));
    assert!(repeated.need() > trace.need());
}
