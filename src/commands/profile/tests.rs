use sweep_engine::history::{Block, Event, History, Kind, Phase, Reading, Share, Site};

use super::analysis::Analysis;
use super::flags::ViewFlags;
use super::tables;
use super::tensors::{Tensor, group_by, module_at_depth};
use super::trace::trace_lines;
use crate::script::Allocations;

fn site(line: u32) -> Option<Site> {
    Some(Site { file: "train.py".into(), line })
}

fn block(id: u64, bytes: u64, line: u32) -> Block {
    Block { id, bytes, site: site(line), ..Block::default() }
}

fn made(id: u64, bytes: u64, line: u32) -> Event {
    Event::Made(block(id, bytes, line))
}

fn freed(id: u64, line: u32) -> Event {
    Event::Freed { id, site: site(line) }
}

/// The totals are 100 in setup; 130, 180, 130, 135 in the forward pass; and 155, 125, 120, 100 in the backward pass.
/// Id 2 is used twice, as an address may be.
fn step() -> Vec<Event> {
    let began = |phase, step| Event::Began { phase, step };
    vec![
        began(Phase::Setup, 0),
        made(0, 100, 1),
        began(Phase::Forward, 1),
        made(1, 30, 2),
        made(2, 50, 2),
        freed(2, 2),
        made(3, 5, 3),
        began(Phase::Backward, 1),
        made(2, 20, 4),
        freed(1, 4),
        freed(3, 5),
        freed(2, 6),
    ]
}

fn unmeasured(events: Vec<Event>, out_of_memory: bool) -> Analysis {
    Analysis::from_history(History { events, readings: Vec::new() }, out_of_memory)
}

fn sizes(tensors: &[Tensor]) -> Vec<u64> {
    tensors.iter().map(|tensor| tensor.bytes).collect()
}

#[test]
fn the_peak_holds_what_was_alive_then() {
    let analysis = unmeasured(step(), false);
    let phases: Vec<_> = analysis
        .highest_span_of_each_phase()
        .iter()
        .map(|span| (span.reading.peak_bytes, span.reading.held_bytes))
        .collect();
    assert_eq!(phases, [(100, Some(100)), (180, Some(135)), (155, Some(100))]);
    let peak = analysis.snapshot.unwrap();
    assert_eq!((peak.allocator_bytes, peak.phase, &peak.site), (Some(180), Phase::Forward, &site(2)));
    assert_eq!(sizes(&peak.tensors), [100, 50, 30]);
}

#[test]
fn the_allocators_count_overrides_the_events_and_the_gap_is_shown() {
    let reading = |peak_bytes| Reading { peak_bytes, held_bytes: Some(7), reserved_bytes: None };
    let analysis =
        Analysis::from_history(History { events: step(), readings: [100, 180, 200].map(reading).into() }, false);
    assert_eq!(analysis.highest_span_of_each_phase()[2].reading, reading(200));
    let peak = analysis.snapshot.unwrap();
    assert_eq!((peak.allocator_bytes, peak.phase, peak.unexplained_bytes()), (Some(200), Phase::Backward, Some(45)));
    assert_eq!(tables::by_kind(&peak).rows[1][..2], ["(unexplained)", "+45 bytes"]);
}

#[test]
fn a_failed_allocation_counts_only_if_the_run_ended_with_it() {
    let mut events = step();
    events.insert(9, Event::OutOfMemory { asked: Some(block(9, 999, 7)), held_bytes: Some(155) });
    let snapshot = unmeasured(events.clone(), true).snapshot.unwrap();
    assert_eq!((snapshot.out_of_memory, &snapshot.site, snapshot.unexplained_bytes()), (true, &site(7), Some(0)));
    assert_eq!((sizes(&snapshot.tensors), snapshot.failed_request.unwrap().bytes), (vec![100, 30, 20, 5], 999));
    assert_eq!(unmeasured(events, false).snapshot.unwrap().allocator_bytes, Some(180));
}

#[test]
fn the_trace_keeps_the_lines_that_move_more_than_the_threshold() {
    let analysis = unmeasured(step(), false);
    let lines =
        |threshold| trace_lines(&analysis, threshold).iter().map(|line| line.site.as_ref().unwrap().line).collect();
    assert_eq!([0, 5, 20, 100].map::<_, Vec<_>>(lines), [&[1, 2, 3, 4, 5, 6][..], &[1, 2, 4, 6], &[1, 2, 4], &[]]);
    let [_, forward, backward] = &trace_lines(&analysis, 20)[..] else { panic!("three lines move that much") };
    assert_eq!((forward.held_bytes, forward.peak_bytes, forward.peak_change_bytes), (130, 180, 80));
    assert_eq!([sizes(&forward.allocated), sizes(&forward.temporary)], [[30], [50]]);
    assert_eq!((backward.held_change_bytes, &backward.freed[0].site), (-10, &site(2)));
}

#[test]
fn the_trace_shows_totals_or_increments_with_each_tensor_and_the_line_that_made_it() {
    let lines = trace_lines(&unmeasured(step(), false), 20);
    let rows = |increments| {
        let grid = tables::trace(&lines[2..], 20, &ViewFlags { top: 10, increments, ..ViewFlags::default() });
        grid.rows.iter().map(|row| row.join("|")).collect::<Vec<_>>()
    };
    let totals = [
        "backward|train.py:4|125 bytes|155 bytes|+|20 bytes|-|other|-|train.py:4",
        "||||-|30 bytes|-|other|-|train.py:2",
    ];
    assert_eq!(rows(false), totals);
    assert!(rows(true)[0].starts_with("backward|train.py:4|-10 bytes|+20 bytes|"), "{:?}", rows(true));
}

#[test]
fn a_flat_array_is_shared_out_with_its_padding() {
    let share = |name: &str, bytes| Share { name: name.into(), bytes, site: None, shape: vec![1] };
    let shares = vec![share("a.b.weight", 40), share("a.c.weight", 30), share("scale", 4)];
    let parts = Tensor::split_by_parameter(&Block { kind: Kind::Parameter, shares, ..block(0, 100, 1) });
    let by_module = |depth| {
        let groups = group_by(&parts, |tensor| module_at_depth(tensor, depth).unwrap());
        groups.iter().map(|group| (group.key, group.bytes)).collect::<Vec<_>>()
    };
    assert_eq!(by_module(None), [("a.b", 40), ("a.c", 30), ("(padding)", 26), ("the model", 4)]);
    assert_eq!(by_module(Some(1)), [("a", 70), ("(padding)", 26), ("the model", 4)]);
}

#[test]
fn a_librarys_lines_split_the_users_line_in_the_tables_and_the_trace() {
    let began = Event::Began { phase: Phase::Forward, step: 1 };
    let history = History { events: vec![began, made(1, 30, 7), made(2, 50, 7), made(3, 5, 7)], readings: Vec::new() };
    let library_lines = [None, Some("gpt.py:1"), Some("gpt.py:2"), None].map(|line| line.map(String::from)).into();
    let analysis = Analysis::from_history(Allocations { library_lines, ..history.into() }, false);
    let tensors = &analysis.snapshot.as_ref().unwrap().tensors;
    let made_at: Vec<_> = tensors.iter().filter_map(Tensor::made_at).collect();
    assert_eq!(made_at, ["train.py:7 > gpt.py:2", "train.py:7 > gpt.py:1", "train.py:7"]);
    let held: Vec<_> = trace_lines(&analysis, 0).iter().map(|line| line.held_bytes).collect();
    assert_eq!(held, [30, 80, 85]);
}
