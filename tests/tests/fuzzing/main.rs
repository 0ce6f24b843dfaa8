//! A short seeded pass of the fuzz harnesses. `EHCA_FUZZ_ROUNDS` multiplies its length.

pub mod harness;

/// Runs `harness` on `count` random strings, of which it must accept something on average.
fn pass(harness: fn(&[u8]) -> u64, count: u64) {
    let parse = |text: String| text.trim().parse().expect("the setting is a number");
    let count = count * std::env::var("EHCA_FUZZ_ROUNDS").map_or(1, parse);
    let mut accepted = harness(&[]);
    for seed in 0..count {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut bytes = vec![0; random.usize(..2000)];
        random.fill(&mut bytes);
        let outcome = std::panic::catch_unwind(|| harness(&bytes));
        accepted += outcome.unwrap_or_else(|_| panic!("seed {seed} failed"));
    }
    println!("{accepted} accepted in {count} runs");
    assert!(accepted > count, "the input does not get far");
}

macro_rules! passes {
    ($($name:ident: $count:expr,)*) => {$(
        #[test]
        fn $name() {
            pass(harness::$name, $count);
        }
    )*};
}

passes! {
    datagrams: 30,
    entries: 150,
    hypercalls: 150,
    machine_code: 30,
    messages: 40,
    packets: 100,
    recordings: 20,
    roce: 100,
    scripts: 12,
    snapshots: 10,
    subnet_management: 40,
}
