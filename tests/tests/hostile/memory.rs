//! Memory that is taken away or rewritten while the adapter uses it, or that is another guest's.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use ehca_device::Bar;
use ehca_device::vfio_user::Client;
use ehca_driver::{
    Bench, Connection, Context, Data, DmaAddresses, DmaMemory, Link, Options, QpOptions, Status,
    Work,
};
use vm_memory::{FileOffset, MmapRegion};

use crate::process::Pair;
use crate::raw::memfd;
use crate::{Scene, beside_a_working_pair};

const BUFFER: usize = 4 << 20;

/// A link whose files are not sealed, and stay within the test's reach. File N is at N << 32.
struct Guest {
    client: Client,
    files: Mutex<Vec<File>>,
}

impl Link for Guest {
    fn load(&self, bar: Bar, offset: u64) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.client
            .read(bar, offset, &mut bytes)
            .map(|()| u64::from_be_bytes(bytes))
    }

    fn store(&self, bar: Bar, offset: u64, value: u64) -> io::Result<()> {
        self.client.write(bar, offset, &value.to_be_bytes())
    }

    fn allocate(&self, length: usize) -> io::Result<DmaMemory> {
        let (mut files, file) = (self.files.lock().unwrap(), memfd(length as u64));
        let mapping =
            MmapRegion::<()>::from_file(FileOffset::new(file.try_clone()?, 0), length).unwrap();
        let address = (files.len() as u64 + 1) << 32;
        self.client.map(address, length as u64, file.as_fd(), 0)?;
        files.push(file);
        let start = NonNull::new(mapping.as_ptr()).unwrap();
        // SAFETY: the mapping is fresh, and the tests leave it alone while its file is short.
        Ok(unsafe { DmaMemory::new(start, length, DmaAddresses::Run(address), mapping) })
    }

    fn route_interrupts(&self, vectors: u16, eventfd: BorrowedFd<'_>) -> io::Result<()> {
        self.client
            .set_interrupts(0, &vec![eventfd; vectors.into()])
    }
}

/// The hostile guest on adapter 2, as side `a`, and a peer of its own.
struct Hostile {
    guest: Arc<Guest>,
    pair: Pair,
}

impl Drop for Hostile {
    /// The driver clears its memory as it frees it, so the files must be whole again.
    fn drop(&mut self) {
        for file in self.guest.files.lock().unwrap().iter() {
            file.set_len(BUFFER as u64).unwrap();
        }
    }
}

impl Hostile {
    fn new(scene: &Scene) -> Self {
        scene.await_departures();
        let client = Client::connect(scene.serve.socket(2)).unwrap();
        let guest = Arc::new(Guest {
            client,
            files: Mutex::default(),
        });
        let context = Context::open_shared(guest.clone(), Options::default()).unwrap();
        let peer = Context::connect(scene.serve.any()).unwrap();
        let pair = Pair::new(&Bench::builder().buffer_size(BUFFER), &context, &peer);
        pair.a.buffer.fill(1);
        pair.b.buffer.fill(2);
        Self { guest, pair }
    }

    fn buffer_file(&self) -> File {
        let index = (self.pair.a.buffer.address() >> 32) as usize - 1;
        self.guest.files.lock().unwrap()[index].try_clone().unwrap()
    }

    /// Moves data to or from the guest's buffer, with `harm` done in the middle, until a request fails.
    fn harm_a_transfer(&self, inward: bool, harm: impl FnOnce()) -> Status {
        let Pair { a, b } = &self.pair;
        let (from, to) = if inward { (b, a) } else { (a, b) };
        let work = || Work::write(from.buffer.sge(..), to.buffer.remote(0));
        from.qp.post_all((0..16).map(|_| work())).unwrap();
        from.cq.wait().unwrap().ok().unwrap();
        harm();
        from.qp.post(work()).unwrap();
        let mut statuses = (0..16).map(|_| from.cq.wait().unwrap().status);
        statuses
            .find(|&status| status != Status::SUCCESS)
            .expect("nothing failed")
    }
}

#[test]
fn a_range_unmapped_during_a_transfer_is_never_touched_again_and_can_be_mapped_anew() {
    beside_a_working_pair(|scene| {
        let hostile = Hostile::new(scene);
        let (Pair { a, b }, client) = (&hostile.pair, &hostile.guest.client);
        hostile.harm_a_transfer(true, || {
            client.unmap(a.buffer.address(), BUFFER as u64).unwrap();
            a.buffer.fill(3);
        });
        assert!(a.buffer.to_vec(..) == vec![3; BUFFER]);

        client
            .map(
                a.buffer.address(),
                BUFFER as u64,
                hostile.buffer_file().as_fd(),
                0,
            )
            .unwrap();
        Pair::new(&Bench::builder(), &a.context, &b.context).transfer(1);
    });
}

#[test]
fn a_client_shrinks_the_file_under_its_buffer() {
    beside_a_working_pair(|scene| {
        for inward in [true, false] {
            let hostile = Hostile::new(scene);
            hostile.harm_a_transfer(inward, || hostile.buffer_file().set_len(4096).unwrap());
            if !inward {
                // Only the copy that was under way, of 64 packets at most, can end in zeros.
                let mut strange = hostile.pair.b.buffer.to_vec(..);
                strange.retain(|&byte| byte != 1);
                assert!(strange.len() <= 64 * 4096 && strange.iter().all(|&byte| byte == 0));
            }
        }
    });
}

#[test]
fn a_client_shrinks_the_files_under_its_rings() {
    beside_a_working_pair(|scene| {
        let hostile = Hostile::new(scene);
        let Pair { a, b } = &hostile.pair;
        let work = || Work::write(a.buffer.sge(..), b.buffer.remote(0));
        a.qp.post_all((0..16).map(|_| work())).unwrap();
        for file in hostile.guest.files.lock().unwrap().iter() {
            file.set_len(0).unwrap();
        }
        b.qp.post(Work::send(b.buffer.sge(..8))).unwrap();
        assert_ne!(b.cq.wait().unwrap().status, Status::SUCCESS);
        scene.assert_others_progress();
    });
}

#[test]
fn a_client_rewrites_its_rings_while_they_are_read() {
    beside_a_working_pair(|scene| {
        for seed in 0..6 {
            let hostile = Hostile::new(scene);
            let Pair { a, b } = &hostile.pair;
            let private = b.pd.allocate(1 << 16).unwrap();
            let work = || Work::write(a.buffer.sge(..1 << 20), b.buffer.remote(0));
            a.qp.post_all((0..32).map(|_| work())).unwrap();

            // Whatever the driver has written outside its buffer is a ring or a shadow doorbell.
            let buffer = (a.buffer.address() >> 32) as usize - 1;
            let files = hostile.guest.files.lock().unwrap();
            let mut targets = Vec::new();
            for (_, file) in files
                .iter()
                .enumerate()
                .filter(|(index, _)| *index != buffer)
            {
                let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
                file.read_exact_at(&mut bytes, 0).unwrap();
                let used = (0..)
                    .step_by(64)
                    .zip(bytes.chunks(64))
                    .filter(|(_, line)| *line != [0; 64]);
                targets.extend(used.map(|(offset, _)| (file, offset)));
            }
            let mut random = fastrand::Rng::with_seed(seed);
            for _ in 0..2000 {
                let (file, offset) = random.choice(&targets).unwrap();
                file.write_all_at(&[random.u8(..)], offset + random.u64(..64))
                    .unwrap();
            }
            drop(files);
            _ = a.qp.post(work());
            scene.assert_others_progress();
            assert!(private.to_vec(..) == [0; 1 << 16]);
        }
    });
}

#[test]
fn a_guest_that_knows_a_key_cannot_join_the_connection_of_others() {
    beside_a_working_pair(|scene| {
        let [first, second, stranger] =
            [(); 3].map(|()| Context::connect(scene.serve.any()).unwrap());
        let victims = Pair::new(&Bench::builder(), &first, &second);
        let (pd, cq) = (stranger.create_pd(), stranger.create_cq(256).unwrap());
        let qp = pd.create_qp(&cq, &cq, &QpOptions::default()).unwrap();
        let target = victims.b.qp.endpoint().unwrap();
        qp.connect(&target, &Connection::default().timeout(8))
            .unwrap();
        let work = Work::write(Data::Inline(b"intrusion"), victims.b.buffer.remote(0));
        qp.post(work).unwrap();
        assert_eq!(cq.wait().unwrap().status, Status::RETRY_EXCEEDED);
        assert_eq!(victims.b.buffer.to_vec(..9), [0; 9]);
        victims.transfer(1);
    });
}
