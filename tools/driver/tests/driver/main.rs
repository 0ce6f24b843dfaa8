//! The driver against the device. Every test that keeps to the rules also checks for no mistakes.

mod allocation;
mod events;
mod lifecycle;
mod links;
mod memory;
mod safety;
mod snapshots;
mod transfers;

use std::time::Duration;

use ehca_driver::{Bench, BenchBuilder, Context, Event, Features, Result};

/// Runs `test` with every extension, with none, and with shadow doorbells alone missing.
fn each_way(builder: BenchBuilder, test: impl Fn(&Bench) -> Result<()>) {
    let no_shadows = Features::all() - Features::SHADOW_DOORBELLS;
    for features in [Features::all(), Features::empty(), no_shadows] {
        println!("with {features:?}");
        clean(builder.clone().features(features), &test);
    }
}

fn clean(builder: BenchBuilder, test: impl FnOnce(&Bench) -> Result<()>) {
    let bench = builder.build().unwrap();
    test(&bench).unwrap();
    let adapters = [&bench.a, &bench.b].map(|side| side.context.adapter().unwrap().clone());
    drop(bench);
    for adapter in adapters {
        let mistakes: Vec<_> = adapter.mistakes().iter().map(ToString::to_string).collect();
        assert_eq!(mistakes, [""; 0]);
    }
}

fn pattern(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes
}

fn event(context: &Context) -> Option<Event> {
    context.wait_event(Duration::from_secs(5)).unwrap()
}
