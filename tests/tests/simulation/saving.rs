//! The same work, with state saved and restored along the way.

use std::time::Duration;

use ehca_device::Subnet;
use ehca_driver::Result;
use fastrand::Rng;

use crate::world::World;
use crate::{ACTIONS, act, finish, seeds_or};

/// Saving is slow in a debug build.
const SEEDS: u64 = 25;

/// Plays a seed, and lets `disturb` come between about one action in eight and the next.
fn play(seed: u64, mut disturb: impl FnMut(&World, &mut Rng)) -> Result<World> {
    let (mut world, mut random) = (World::new(seed, Subnet::new())?, Rng::with_seed(!seed));
    for _ in 0..ACTIONS {
        act(&mut world)?;
        if random.u8(..8) == 0 {
            disturb(&world, &mut random);
        }
    }
    finish(&mut world)?;
    world.check_outcome()?;
    Ok(world)
}

#[test]
fn restoring_the_subnet_at_random_steps_changes_nothing() -> Result<()> {
    let mut while_busy = 0;
    for seed in seeds_or(SEEDS) {
        let undisturbed = play(seed, |_, _| {})?;
        let restored = play(seed, |World { subnet, .. }, _| {
            let saved = subnet.save().unwrap();
            (subnet.restore(&saved)).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
            let adapters = subnet.status().adapters;
            let mut queue_pairs = adapters.iter().flat_map(|adapter| &adapter.queue_pairs);
            while_busy += usize::from(queue_pairs.any(|qp| qp.sends > 0));
        })?;
        assert_eq!(restored.history, undisturbed.history, "seed {seed}");
        // This holds the time, the counters and the faults' counts too.
        let [first, second] = [restored, undisturbed].map(|world| {
            let memory = (world.hosts.iter()).map(|host| host.buffer.to_vec(..host.image.len()));
            (world.subnet.save().unwrap(), memory.collect::<Vec<_>>())
        });
        assert!(first.0 == second.0, "seed {seed}: the state differs");
        assert!(first.1 == second.1, "seed {seed}: the memory differs");
    }
    println!("{while_busy} restores with sends outstanding");
    assert!(while_busy > seeds_or(SEEDS).count());
    Ok(())
}

/// The stop is far longer than all retries together.
#[test]
fn stopping_and_restoring_one_adapter_at_random_steps_follows_the_model() -> Result<()> {
    for seed in seeds_or(SEEDS) {
        play(seed, |world, random| {
            let host = &world.hosts[random.usize(..world.hosts.len())];
            let adapter = host.context.adapter().unwrap();
            adapter.stop();
            let saved = adapter.save().unwrap();
            world.subnet.advance(Duration::from_millis(50));
            (adapter.restore(&saved)).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
            adapter.start().unwrap();
        })?;
    }
    Ok(())
}
