//! Random work on several adapters under random faults, on virtual time, against a simple model.
//!
//! `world` builds a seed's subnet, `requests` posts work and applies it to the model at once, `keys`
//! adds fast registration, and `check` compares completions and memory with the model.
//!
//! `EHCA_SEEDS` is the number of seeds (200, or 25 with saving), and `EHCA_FIRST_SEED` the first (0).

mod check;
mod keys;
mod requests;
mod saving;
mod world;

use std::num::NonZeroUsize;
use std::ops::Range;
use std::panic::catch_unwind;
use std::time::Duration;

use ehca_device::Subnet;
use ehca_driver::{Features, Modify, QpState, Result};

use world::{Weather, World};

const ACTIONS: usize = 120;

/// What the runs did, to show that they test something.
#[derive(Debug, Default)]
struct Tally {
    succeeded: u64,
    failed: u64,
    received: u64,
    keys_returned: u64,
    faults_fired: u64,
}

fn setting(name: &str, default: u64) -> u64 {
    let parse = |text: String| text.trim().parse().expect("the setting is a number");
    std::env::var(name).map_or(default, parse)
}

fn seeds() -> Range<u64> {
    seeds_or(200)
}

fn seeds_or(count: u64) -> Range<u64> {
    let first = setting("EHCA_FIRST_SEED", 0);
    first..first + setting("EHCA_SEEDS", count)
}

#[test]
fn random_work_under_random_faults_follows_the_model() {
    let (mut total, count) = (Tally::default(), seeds().count() as u64);
    for seed in seeds() {
        let Ok(tally) = catch_unwind(|| simulate(seed).unwrap()) else {
            panic!("seed {seed} failed; run it alone with EHCA_FIRST_SEED={seed} EHCA_SEEDS=1");
        };
        total.succeeded += tally.succeeded;
        total.failed += tally.failed;
        total.received += tally.received;
        total.keys_returned += tally.keys_returned;
        total.faults_fired += tally.faults_fired;
    }
    println!("{count} seeds: {total:?}");
    if count >= 200 {
        assert!(total.succeeded > 20 * count && total.received > 10 * count);
        assert!(total.failed > 0 && total.faults_fired > count);
        assert!(total.keys_returned > count / 10);
    }
}

/// Nothing is recorded or traced, so the copies are those that users run, and the seed's faults are on.
#[test]
fn batches_of_one_have_the_same_effect_as_full_batches() -> Result<()> {
    let run = |seed, limit| -> Result<_> {
        let subnet = Subnet::new();
        subnet.limit_batches(limit);
        let mut world = World::new(seed, subnet)?;
        play(&mut world)?;
        let memory: Vec<_> = (world.hosts.iter())
            .map(|host| host.buffer.to_vec(..host.image.len()))
            .collect();
        Ok((world.history, world.subnet.status().to_string(), memory))
    };
    for seed in seeds() {
        let (full, single) = (run(seed, NonZeroUsize::MAX)?, run(seed, NonZeroUsize::MIN)?);
        assert_eq!(full.0, single.0, "seed {seed}");
        assert_eq!(full.1, single.1, "seed {seed}");
        assert!(full.2 == single.2, "seed {seed}: the memory differs");
    }
    Ok(())
}

fn simulate(seed: u64) -> Result<Tally> {
    let mut world = World::new(seed, Subnet::new())?;
    play(&mut world)?;
    Ok(world.tally)
}

fn play(world: &mut World) -> Result<()> {
    for _ in 0..ACTIONS {
        act(world)?;
    }
    finish(world)?;
    world.check_outcome()
}

fn act(world: &mut World) -> Result<()> {
    let random = &mut world.random;
    let end = random.usize(..world.ends.len());
    match random.u8(..110) {
        0..52 => world.post_random_request(end)?,
        // Enough at once to fill a batch.
        52..55 => (0..random.u8(2..20)).try_for_each(|_| world.post_random_request(end))?,
        55..75 => drop(world.post_receive(world.ends[end].receives)?),
        75..83 => drop(world.subnet.step(world.subnet.now())),
        83..90 => (world.subnet).advance(Duration::from_micros(random.u64(..600))),
        90..96 => world.poll()?,
        96..98 => drain_briefly(world, end)?,
        100..109 => world.lend_key(end)?,
        109 => {
            let host = &world.hosts[world.ends[end].host];
            if host.has(Features::RESIZE_CQ) {
                host.cq.resize(random.u32(1024..1200))?;
            }
        }
        _ if world.weather == Weather::Storm => {
            let (adapter, port) = (world.ends[end].host, random.u8(1..=2));
            world.subnet.set_link(adapter, port, random.bool()).unwrap();
        }
        _ => {}
    }
    Ok(())
}

/// Passes through SQD, which must lose nothing.
fn drain_briefly(world: &World, end: usize) -> Result<()> {
    let qp = &world.ends[end].qp;
    for (from, to) in [(QpState::RTS, QpState::SQD), (QpState::SQD, QpState::RTS)] {
        if qp.state()? == from {
            qp.modify(&Modify::to(to))?;
        }
        world.subnet.step(world.subnet.now());
    }
    Ok(())
}

/// Supplies receives and time until every request has ended. The faults go on.
fn finish(world: &mut World) -> Result<()> {
    for end in 0..world.ends.len() {
        world.post_last_request(end)?;
    }
    for _ in 0..5000 {
        for queue in 0..world.queues.len() {
            while world.post_receive(queue)? {}
        }
        world.subnet.advance(Duration::from_millis(1));
        world.poll()?;
        if world.is_finished()? {
            // Stragglers must do no harm.
            world.subnet.advance(Duration::from_millis(50));
            return world.poll();
        }
    }
    panic!("requests never ended:\n{}", world.subnet.status());
}
