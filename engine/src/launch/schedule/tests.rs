use std::collections::BTreeSet;

use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64Mcg;

use super::{Access, STREAMS, Schedule};

/// For each launch, all that its stream and its waits put before it.
fn predecessors(launches: &[Vec<Access>]) -> Vec<BTreeSet<usize>> {
    let (mut schedule, mut last) = (Schedule::default(), [None; STREAMS]);
    let mut all: Vec<BTreeSet<usize>> = Vec::new();
    for (number, accesses) in launches.iter().enumerate() {
        let turn = schedule.add(accesses.clone());
        let direct = turn.waits_for.into_iter().chain(last[turn.stream].replace(number));
        all.push(direct.flat_map(|earlier| all[earlier].iter().copied().chain([earlier])).collect());
    }
    assert!(schedule.last_launches().eq(last.into_iter().flatten()));
    all
}

#[test]
fn a_launch_follows_every_earlier_one_that_writes_its_bytes_or_reads_what_it_writes() {
    for seed in 0..30 {
        let mut rng = Pcg64Mcg::seed_from_u64(seed);
        let mut access = || {
            let start = rng.random_range(0..20 + 10 * seed as usize);
            Access { addresses: start..start + rng.random_range(1..6), writes: rng.random_bool(0.3) }
        };
        let launches: Vec<Vec<_>> = (0..100).map(|_| vec![access(), access(), access()]).collect();
        let touched = |launch: usize, only_written: bool| -> BTreeSet<usize> {
            let accesses = launches[launch].iter().filter(|access| access.writes || !only_written);
            accesses.flat_map(|access| access.addresses.clone()).collect()
        };
        let spoils = |writer, other| !touched(writer, true).is_disjoint(&touched(other, false));
        for (later, before) in predecessors(&launches).iter().enumerate() {
            for earlier in (0..later).filter(|&earlier| spoils(earlier, later) || spoils(later, earlier)) {
                assert!(before.contains(&earlier), "seed {seed}: {later} may overtake {earlier}");
            }
        }
    }
}

#[test]
fn launches_that_only_read_the_same_bytes_may_overlap() {
    let read = |start| Access { addresses: start..start + 10, writes: false };
    let write = |start| Access { writes: true, ..read(start) };
    let launches = [vec![write(0)], vec![read(0), write(10)], vec![read(0), write(20)], vec![read(10), write(0)]];
    let expected = [&[][..], &[0], &[0], &[0, 1, 2]].map(|numbers| BTreeSet::from_iter(numbers.iter().copied()));
    assert_eq!(predecessors(&launches), expected);
}

#[test]
fn nothing_overlaps_a_launch_that_touches_everything() {
    let read = |start| vec![Access { addresses: start..start + 10, writes: false }];
    let launches = [read(0), read(10), vec![Access::EVERYTHING], read(20), read(30)];
    let expected = [&[][..], &[], &[0, 1], &[0, 1, 2], &[0, 1, 2]];
    assert_eq!(predecessors(&launches), expected.map(|numbers| BTreeSet::from_iter(numbers.iter().copied())));
}
