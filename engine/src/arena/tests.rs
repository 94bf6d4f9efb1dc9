use rand::{Rng, SeedableRng};

use super::layout::ALIGNMENT;
use super::*;
use crate::Target;
use crate::history::{Block, Event};

fn made(id: u64, bytes: u64) -> Event {
    Event::Made(Block { id, bytes, ..Block::default() })
}

fn freed(id: u64) -> Event {
    Event::Freed { id, site: None }
}

fn offsets(layout: &Layout) -> Vec<Option<usize>> {
    layout.places.iter().map(|place| place.offset).collect()
}

fn cursor_in_arena_of(bytes: usize, layout: Layout) -> Cursor {
    let arena = Arena::new(&Backend::ShapesOnly(Target::Cpu), bytes, String::new).unwrap();
    Cursor::new(&arena, &Rc::new(layout), 0)
}

#[test]
fn buffers_that_are_alive_together_never_overlap() {
    for seed in 0..50 {
        let mut rng = rand_pcg::Pcg64Mcg::seed_from_u64(seed);
        let (mut events, mut alive, mut pairs) = (Vec::new(), Vec::new(), Vec::new());
        for index in 0..120 {
            events.extend(alive.extract_if(.., |_| rng.random_bool(0.1)).map(|gone| freed(gone as u64)));
            events.push(made(index as u64, rng.random_range(1..5000)));
            pairs.extend(alive.iter().map(|&other| (index, other)));
            alive.push(index);
        }
        let layout = Layout::of_setup(&events).unwrap();
        let start = |index: usize| layout.places[index].offset.unwrap();
        let end = |index: usize| start(index) + layout.places[index].bytes;
        assert!(pairs.iter().all(|&(a, b)| end(a) <= start(b) || end(b) <= start(a)), "seed {seed}");
        assert!((0..120).all(|index| end(index) <= layout.bytes), "seed {seed}");
        assert!((0..120).all(|index| start(index).is_multiple_of(ALIGNMENT)), "seed {seed}");
    }
}

#[test]
fn a_buffer_takes_the_place_of_one_that_has_gone() {
    let layout = Layout::of_step(&[made(0, 1024), made(1, 500), freed(1), made(2, 300), freed(2), freed(0)]).unwrap();
    assert_eq!(offsets(&layout), [Some(0), Some(1024), Some(1024)]);
    assert_eq!((layout.bytes, layout.peak_bytes, layout.repeats), (1536, 1524, true));
}

#[test]
fn a_place_is_not_handed_on_at_once_where_the_peak_leaves_room() {
    let sizes = [1024, 256, 256, 256, 256];
    let one_after_another: Vec<_> = (0..).zip(sizes).flat_map(|(id, bytes)| [made(id, bytes), freed(id)]).collect();
    let layout = Layout::of_step(&one_after_another).unwrap();
    assert_eq!(layout.bytes, 1024);
    let small = &offsets(&layout)[1..];
    assert!(small.windows(2).all(|pair| pair[0] != pair[1]), "{small:?}");
}

#[test]
fn a_step_that_keeps_a_buffer_or_frees_an_older_one_does_not_repeat() {
    let keeps = Layout::of_step(&[made(0, 100), made(1, 256), freed(1)]).unwrap();
    assert_eq!(offsets(&keeps), [None, Some(0)]);
    assert_eq!((keeps.bytes, keeps.kept_bytes, keeps.repeats), (256, 100, false));
    assert!(!Layout::of_step(&[freed(0)]).unwrap().repeats);
}

#[test]
fn bytes_that_are_in_use_are_not_lent_again() {
    let arena = Arena::new(&Backend::ShapesOnly(Target::Cpu), 1024, String::new).unwrap();
    let middle = arena.lend(256, 256).unwrap();
    for (start, bytes) in [(256, 256), (0, 257), (511, 1), (300, 10), (0, 1024)] {
        assert!(arena.lend(start, bytes).is_none(), "{bytes} bytes at {start}");
    }
    assert!(arena.lend(0, 256).is_some() && arena.lend(512, 512).is_some());
    drop(middle);
    assert_eq!((arena.vacant_bytes(), arena.take_least_vacant_bytes()), (1024, 256));
    assert!(arena.lend(0, 1024).is_some());
}

#[test]
fn a_place_beyond_the_arena_is_not_given() -> Result<()> {
    let layout = Layout::of_step(&[made(0, 256), made(1, 256), freed(1), freed(0)])?;
    let mut cursor = cursor_in_arena_of(511, layout);
    assert!(cursor.next_place(256, String::new)?.is_some());
    assert!(cursor.next_place(256, String::new)?.is_none());
    cursor.finish()
}

#[test]
fn a_total_that_cannot_be_addressed_is_a_size_limit() {
    let huge = isize::MAX as u64;
    assert!(matches!(Layout::of_setup(&[made(0, huge), made(1, huge)]), Err(Error::SizeLimit(_))));
}
