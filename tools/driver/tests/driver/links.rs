//! Each kind of link.

use std::io;
use std::ptr::NonNull;
use std::time::Duration;

use ehca_driver::device::Runner;
use ehca_driver::device::vfio_user::Server;
use ehca_driver::*;

use crate::pattern;

/// A ping-pong between two threads, one of which sleeps on events.
fn converse(first: &Context, second: &Context) -> Result<()> {
    const ROUNDS: u8 = 200;
    let (a, b) = Bench::builder().timeout(20).pair(first, second)?;
    let echo = || {
        for _ in 0..ROUNDS {
            b.qp.post_receive(0, &[b.buffer.sge(..)])?;
            loop {
                b.cq.arm(Notify::Any)?;
                match b.cq.poll()? {
                    Some(completion) if completion.ok()?.is_receive() => break,
                    Some(_) => {}
                    None => assert!(b.context.wait_event(Duration::from_secs(60))?.is_some()),
                }
            }
            b.qp.post(Work::send(Data::Inline(&b.buffer.to_vec(..1))))?;
        }
        Ok::<_, Error>(())
    };
    std::thread::scope(|scope| {
        let echo = scope.spawn(echo);
        for round in 0..ROUNDS {
            a.qp.post_receive(0, &[a.buffer.sge(..)])?;
            a.qp.post(Work::send(Data::Inline(&[round])))?;
            a.cq.wait()?.ok()?;
            a.cq.wait()?.ok()?;
            assert_eq!(a.buffer.to_vec(..1), [round]);
        }
        echo.join().unwrap()
    })
}

#[test]
fn under_a_runner() -> Result<()> {
    let subnet = Subnet::new();
    let _runner = Runner::spawn(&subnet)?;
    for features in [Features::all(), Features::empty()] {
        let options = Options::default().features(features);
        let open = || Context::open(LocalLink::new(&subnet, Clock::Real)?, options);
        converse(&open()?, &open()?)?;
    }
    Ok(())
}

#[test]
fn over_sockets_until_the_server_goes() -> Result<()> {
    let (directory, subnet) = (tempfile::tempdir()?, Subnet::new());
    let mut server = Server::new(&subnet)?;
    let sockets = ["a", "b"].map(|name| directory.path().join(name));
    let adapters = [server.serve(&sockets[0])?, server.serve(&sockets[1])?];
    let server = server.spawn()?;

    let first = Context::connect(&sockets[0])?;
    let stock = Options::default().features(Features::empty());
    let second = Context::open(SocketLink::connect(&sockets[1])?, stock)?;
    converse(&first, &second)?;

    let (a, b) = Bench::builder().timeout(20).pair(&first, &second)?;
    let mut heap = pattern(9000);
    // SAFETY: the adapter only reads it, and it outlives the region.
    let region = unsafe { a.pd.register(heap.as_mut_ptr(), 9000, 0, Rights::empty())? };
    a.qp.post(Work::write(region.sge(..), b.buffer.remote(0)))?;
    a.cq.wait()?.ok()?;
    assert!(b.buffer.to_vec(..9000) == heap);
    assert!(adapters.iter().all(|adapter| adapter.mistakes().is_empty()));

    drop(server);
    assert!(matches!(a.cq.wait(), Err(Error::Link(_))));
    Ok(())
}

/// The least that a link can be, as over PCI: no interrupts, the mailbox, and memory in loose pages.
struct Bare(LocalLink);

impl Link for Bare {
    fn load(&self, bar: Bar, offset: u64) -> io::Result<u64> {
        self.0.load(bar, offset)
    }

    fn store(&self, bar: Bar, offset: u64, value: u64) -> io::Result<()> {
        self.0.store(bar, offset, value)
    }

    fn allocate(&self, length: usize) -> io::Result<DmaMemory> {
        let layout = std::alloc::Layout::from_size_align(length, 4096).unwrap();
        // SAFETY: the driver never asks for 0 bytes.
        let start = NonNull::new(unsafe { std::alloc::alloc_zeroed(layout) }).unwrap();
        let adapter = self.0.adapter().unwrap();
        let mut pages = Vec::new();
        for address in (start.as_ptr() as u64..).step_by(4096).take(length / 4096) {
            // SAFETY: the page is only ever reached as DMA memory.
            let backing = unsafe { device::Backing::process(std::process::id() as i32, address) };
            pages.push((1 << 50) - address);
            adapter.map((1 << 50) - address, 4096, backing).unwrap();
        }
        // SAFETY: the memory is aligned and never freed.
        Ok(unsafe { DmaMemory::new(start, length, DmaAddresses::Pages(pages), ()) })
    }

    fn virtual_time(&self) -> Option<&Subnet> {
        self.0.virtual_time()
    }
}

#[test]
fn over_a_bare_link() -> Result<()> {
    let subnet = Subnet::new();
    let link = Bare(LocalLink::new(&subnet, Clock::Virtual)?);
    let context = Context::open(link, Options::default())?;
    let (a, b) = Bench::builder().pair(&context, &context)?;
    a.buffer.write(0, &pattern(20_000));
    a.cq.arm(Notify::Any)?;
    a.qp.post(Work::write(a.buffer.sge(..20_000), b.buffer.remote(1)))?;
    assert!(context.event_fd().is_none());
    assert_eq!(
        crate::event(&context),
        Some(Event::Completion { cq: a.cq.id() })
    );
    assert!(b.buffer.to_vec(1..20_001) == pattern(20_000));
    assert!(
        a.pd.allocate_with(1, Rights::all(), Paging::Direct)
            .is_err()
    );
    Ok(())
}
