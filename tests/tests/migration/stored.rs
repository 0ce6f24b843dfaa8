//! The sample of saved state that `tests/data/README.md` lists.
//!
//! With `EHCA_WRITE_SAMPLE=FOLDER`, the first test writes what it has made there, for a new version.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use ehca_device::{Action, Adapter, Backing, Fault, Kind, Memory, PciFunction, PciIds, Subnet};
use ehca_driver::mmio::qpedmm::qpedx_hcr;
use ehca_driver::{Bar, Bench, Connection, Mtu, Notify, QpOptions, Rights, Transport, Work};
use rmpv::Value;

use crate::raw::memfd;

/// The DMA addresses that the drivers of the sample use.
const BASE: u64 = 64 << 20;
const SIZE: usize = 2 << 20;
const HEADER: usize = 20;

/// Adapter 0 writes the first and sends the second, and reads the third from adapter 1.
const PHRASES: [&str; 3] = ["written,", "sent on,", "fetched,"];
const LENGTH: usize = 4096;

type Sample = BTreeMap<String, Vec<u8>>;
type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn payload(index: usize) -> Vec<u8> {
    PHRASES[index].repeat(LENGTH / 8).into_bytes()
}

/// Every kind of resource, with a read in its slot, a write cut short, a late packet and a timer.
fn make() -> Result<Sample> {
    let bench = Bench::builder().mtu(Mtu::BYTES_256).timeout(20).build()?;
    let Bench { subnet, a, b, .. } = &bench;
    let (c, d) = Bench::builder().pair(&a.context, &b.context)?;
    a.buffer.write(0, &[payload(0), payload(1)].concat());
    d.buffer.write(0, &payload(2));

    let srq = b.pd.create_srq(8, 1)?;
    srq.post_receive(0, &[b.buffer.sge(..)])?;
    let options = QpOptions::default().transport(Transport::Ud).srq(&srq);
    let listener = b.pd.create_qp(&b.cq, &b.cq, &options)?;
    listener.start_datagrams(&Connection::default())?;
    listener.attach([0xff; 16], 0xc001)?;

    let (fast, _invalid) = (
        b.pd.create_fast_region(&b.buffer)?,
        b.pd.create_fast_region(&b.buffer)?,
    );
    let mapping = fast.map(100..100 + LENGTH, 7, Rights::all() - Rights::BIND)?;
    let (first_type, second_type) = (d.pd.create_window()?, d.pd.create_type_2_window()?);
    let (address, rights) = (d.buffer.address(), Rights::REMOTE_READ);
    let grant = second_type.grant(9, &d.buffer, address, LENGTH as u32, rights)?;
    b.qp.post(Work::fast_register(&mapping))?;
    d.qp.post(Work::bind(&first_type, &d.buffer, address, 8, rights))?;
    d.qp.post(Work::bind_type_2(&grant))?;
    subnet.settle();

    d.qp.page().set_field(qpedx_hcr::Value::HOLD_READS, 1)?;
    c.qp.post(Work::read(c.buffer.sge(..LENGTH), grant.remote(0)))?;
    let late = Fault::new(Action::Delay(Duration::from_millis(1)));
    subnet.inject(late.kind(Kind::Write).nth(16))?;
    a.qp.post(Work::write(a.buffer.sge(..LENGTH), mapping.remote(0)))?;
    subnet.settle();
    b.qp.post_receive(1, &[b.buffer.sge(2 * LENGTH..)])?;
    b.cq.arm(Notify::Solicited)?;
    let send = Work::send(a.buffer.sge(LENGTH..2 * LENGTH));
    a.qp.post(send.solicited(true).invalidating(mapping.key()))?;

    let mut sample = Sample::from([("subnet.ehcasav".into(), subnet.save()?)]);
    for (index, side) in [a, b].into_iter().enumerate() {
        let (adapter, mut memory) = (side.context.adapter().unwrap(), vec![0; SIZE]);
        adapter.stop();
        adapter.read_memory(BASE, &mut memory)?;
        let memory = miniz_oxide::deflate::compress_to_vec(&memory, 1);
        sample.insert(format!("memory-{index}.deflate"), memory);
        sample.insert(format!("adapter-{index}.ehcasav"), adapter.save()?);
        adapter.start()?;
    }
    let function = stopped_function();
    function.config_write(0x18, &(5_u64 << 30).to_le_bytes());
    function.config_write(4, &[6]);
    sample.insert("function.ehcasav".into(), function.save()?);
    Ok(sample)
}

fn stopped_function() -> PciFunction {
    let function = PciFunction::attach(&Subnet::new(), Memory::new(), PciIds::default(), |_| {});
    function.inspect(PciFunction::stop).unwrap()
}

/// Adapters with the sample's memory, and nothing else of it.
fn attach(subnet: &Subnet, sample: &Sample) -> [(Adapter, File); 2] {
    [0, 1].map(|index| {
        let (file, packed) = (
            memfd(SIZE as u64),
            &sample[&format!("memory-{index}.deflate")],
        );
        let memory = miniz_oxide::inflate::decompress_to_vec(packed).unwrap();
        file.write_all_at(&memory, 0).unwrap();
        let adapter = subnet.attach(Memory::new(), |_: u16| {}).unwrap();
        let backing = Backing::File {
            file: file.try_clone().unwrap(),
            offset: 0,
            writable: true,
        };
        adapter.map(BASE, SIZE as u64, backing).unwrap();
        (adapter, file)
    })
}

/// Lets the read go, and checks that the three transfers end.
fn finish(subnet: &Subnet, guests: &[(Adapter, File); 2]) {
    let arrived = || {
        [(0, 1), (1, 1), (2, 0)].map(|(phrase, guest)| {
            let (mut memory, wanted) = (vec![0; SIZE], payload(phrase));
            guests[guest].1.read_exact_at(&mut memory, 0).unwrap();
            memory.windows(LENGTH).step_by(4).any(|it| it == wanted)
        })
    };
    assert_eq!(arrived(), [false; 3]);
    let before = subnet.status().adapters;
    for qp in before[1].queue_pairs.iter().filter(|qp| qp.peer.is_some()) {
        (guests[1].0).store(Bar::Pages, qp.page + qpedx_hcr::OFFSET, 0);
    }
    subnet.advance(Duration::from_secs(60));
    assert_eq!(arrived(), [true; 3]);
    let after = subnet.status().adapters;
    for (index, completions) in [3, 1].into_iter().enumerate() {
        let (before, after) = (&before[index], &after[index]);
        let made = after.counters.completions - before.counters.completions;
        assert_eq!((made, &after.mistakes[..]), (completions, &[][..]));
        assert!(after.queue_pairs.iter().all(|qp| qp.cause.is_none()));
    }
    assert!(after[1].counters.interrupts > before[1].counters.interrupts);
}

/// Whether `new` says all that `old` does. A later release may have more members, and more in an offer.
fn includes(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Map(new), Value::Map(old)) => old.iter().all(|(name, old)| {
            let new = new.iter().find(|member| member.0 == *name);
            new.is_some_and(|(_, new)| match (name.as_str(), new, old) {
                (Some("offer"), Value::Array(new), Value::Array(old)) => {
                    old.iter().all(|member| new.contains(member))
                }
                _ => includes(new, old),
            })
        }),
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| includes(new, old))
        }
        _ => new == old,
    }
}

#[track_caller]
fn assert_nothing_lost(saved_again: &[u8], stored: &[u8]) {
    let parse = |bytes: &[u8]| rmpv::decode::read_value(&mut &bytes[HEADER..]).unwrap();
    assert!(includes(&parse(saved_again), &parse(stored)));
}

fn check(sample: &Sample) -> Result<()> {
    let (subnet, stored) = (Subnet::new(), &sample["subnet.ehcasav"]);
    let guests = attach(&subnet, sample);
    subnet.restore(stored)?;
    assert_nothing_lost(&subnet.save()?, stored);
    finish(&subnet, &guests);

    // The late packet is not part of either adapter, so a retry has to replace it.
    let subnet = Subnet::new();
    let guests = attach(&subnet, sample);
    for (index, (adapter, _)) in guests.iter().enumerate() {
        let stored = &sample[&format!("adapter-{index}.ehcasav")];
        adapter.stop();
        adapter.restore(stored)?;
        assert_nothing_lost(&adapter.save()?, stored);
        adapter.start()?;
    }
    finish(&subnet, &guests);

    let (function, stored) = (stopped_function(), &sample["function.ehcasav"]);
    function.restore(stored)?;
    assert_nothing_lost(&function.save()?, stored);
    assert_eq!(
        function.bar_range(Bar::Pages),
        Some(5 << 30..=(6 << 30) - 1)
    );
    Ok(())
}

#[test]
fn a_new_sample_goes_on_where_it_was_saved() -> Result<()> {
    let sample = make()?;
    check(&sample)?;
    if let Some(folder) = std::env::var_os("EHCA_WRITE_SAMPLE") {
        for (name, bytes) in sample {
            fs::write(Path::new(&folder).join(name), bytes)?;
        }
    }
    Ok(())
}

#[test]
fn the_sample_of_version_1_goes_on_where_it_was_saved() -> Result<()> {
    let mut sample = Sample::new();
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("data/saved-1"))? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into();
        sample.insert(name, fs::read(entry.path())?);
    }
    check(&sample)
}
