//! Queue entries.

use ehca_device::{Bar, Subnet};
use ehca_mmio::hypercall::{PageSize, Rights, ServiceType};
use ehca_mmio::qptemm::{qpx_rqa, qpx_sqa};
use ehca_mmio::work::*;
use zerocopy::{FromZeros, Immutable, IntoBytes};

use super::guest::{DATA, DATA_SIZE, ENTRY_SIZE, Guest, QKEY, SLOTS};
use super::input::Input;
use super::scene::{CONNECTED, MULTICAST_GID, MULTICAST_LID, Scene};

type Entry = [u8; ENTRY_SIZE];

/// Posts entries, and changes some after their doorbell. None may write where no key allows.
pub fn entries(bytes: &[u8]) -> u64 {
    let input = &mut Input(bytes);
    let mut scene = Scene::new(Subnet::new(), input);
    while input.has_more() {
        if input.rarely() {
            let (guest, ring) = (&scene.guests[input.below(2) as usize], input.below(2));
            let queue = &guest.queues[[CONNECTED, scene.receives][ring as usize]];
            let slot = queue.posted[ring as usize].wrapping_sub(input.below(3)) % SLOTS;
            let offset = slot * ENTRY_SIZE as u64 + input.below(128);
            guest.write(queue.rings[ring as usize] + offset, input.take(2));
        } else {
            scene.act(input);
        }
    }
    let arrived = scene.finish();
    scene.guests.iter().for_each(Guest::assert_guards_are_whole);
    arrived
}

fn put(entry: &mut Entry, offset: usize, part: &(impl IntoBytes + Immutable)) {
    part.write_to_prefix(&mut entry[offset..]).unwrap();
}

impl Guest {
    /// An address and a key.
    pub(super) fn place(&self, input: &mut Input) -> (u64, u32) {
        let key = self.keys[input.below(24).saturating_sub(19) as usize];
        let address = DATA + input.below(200) * 96;
        (input.near(address), input.near(key) as u32)
    }

    pub(super) fn key_to_invalidate(&self, input: &mut Input) -> u32 {
        let key = input.pick(&self.keys[2..]);
        input.near(key) as u32
    }

    /// Its page list is in the block at address 0, where anything may stand.
    fn fast_register(&self, input: &mut Input) -> FastRegister {
        let (page_size, page_list) = input.pick(&[(PageSize::DIRECT.0, DATA), (0, 0), (1, 0)]);
        let rights = (Rights::all() - Rights::BIND).bits();
        let length = input.pick(&[DATA_SIZE / 2, DATA_SIZE, 100, 0]);
        FastRegister {
            virtual_address: input.near(DATA).into(),
            length: input.near(length).into(),
            page_list: input.near(page_list).into(),
            key: (input.near(self.keys[3]) as u32).into(),
            access_word: (input.near(u32::from(page_size) << 24 | rights) as u32).into(),
            first_offset: (input.near(0_u8) as u32).into(),
            reserved: 0.into(),
        }
    }

    fn put_list(&self, entry: &mut Entry, offset: usize, lengths: &[u64], input: &mut Input) {
        for (index, &length) in lengths.iter().enumerate() {
            let (address, key) = self.place(input);
            let sge = Sge {
                vaddr: address.into(),
                lkey: key.into(),
                length: (input.near(length) as u32).into(),
            };
            put(entry, offset + index * size_of::<Sge>(), &sge);
        }
    }

    /// `ring` is 0 for a send and 1 for a receive.
    fn post(&mut self, queue: usize, ring: usize, mut entry: Entry, input: &mut Input) {
        input.scramble(&mut entry[..160]);
        let count = input.near(1_u8);
        let queue = &mut self.queues[queue];
        let address = queue.rings[ring] + queue.posted[ring] % SLOTS * ENTRY_SIZE as u64;
        queue.posted[ring] = queue.posted[ring].wrapping_add(count);
        let queue = *queue;
        self.write(address, &entry);
        if let Some(shadow) = queue.shadow {
            let total = queue.posted[ring] as u32;
            self.write(shadow + 64 * ring as u64, &total.to_be_bytes());
        }
        let doorbell = queue.page + [qpx_sqa::OFFSET, qpx_rqa::OFFSET][ring];
        let value = if queue.shadow.is_some() { 0 } else { count };
        self.adapter.store(Bar::Pages, doorbell, value);
    }

    pub(super) fn post_receive(&mut self, queue: usize, lengths: &[u64], input: &mut Input) {
        let (mut entry, mut header) = (Entry::new_zeroed(), Header::new_zeroed());
        header.nr_of_data_seg = lengths.len() as u8;
        put(&mut entry, 0, &header);
        self.put_list(&mut entry, SGE_OFFSET, lengths, input);
        self.post(queue, 1, entry, input);
    }
}

impl Scene {
    pub(super) fn post_receive(&mut self, side: usize, input: &mut Input) {
        let lengths = input.pick(&[&[DATA_SIZE / 4][..], &[7, 0, 1000, 1000, 8000], &[48], &[]]);
        self.guests[side].post_receive(self.receives, lengths, input);
    }

    pub(super) fn post_send(&mut self, side: usize, input: &mut Input) {
        use Operation as O;
        let operations = [
            O::SEND,
            O::RDMA_WRITE,
            O::BIND_MW,
            O::RDMA_READ,
            O::FETCH_ADD,
            O::COMP_SWAP,
        ];
        let key_changes = [O::FAST_REGISTER, O::BIND_TYPE_2, O::LOCAL_INVALIDATE];
        let changes_a_key = input.below(6) == 5;
        let operation = input.pick(match self.service {
            _ if changes_a_key => &key_changes,
            ServiceType::UD => &operations[..1],
            ServiceType::UC => &operations[..3],
            _ => &operations,
        });
        let lengths = match operation {
            O::FETCH_ADD | O::COMP_SWAP => input.pick(&[&[8][..], &[3, 5]]),
            _ => input.pick(&[
                &[8][..],
                &[],
                &[256],
                &[1, 0, 700, 24, 300],
                &[4096],
                &[8191],
            ]),
        };
        let (mut entry, mut header) = (Entry::new_zeroed(), Header::new_zeroed());
        let may_be_inline = matches!(operation, O::SEND | O::RDMA_WRITE);
        header.optype = operation.0;
        header.wr_flag = input.byte() & if may_be_inline { 0xf8 } else { 0xf0 };
        if input.below(8) == 7 {
            header.wr_flag =
                header.wr_flag & !WorkFlags::IMMEDIATE.bits() | WorkFlags::INVALIDATE.bits();
        }
        header.nr_of_data_seg = if changes_a_key {
            0
        } else {
            lengths.len() as u8
        };
        header.resync_psn_sqp.set(input.near(100_u8) as u32);
        header.local_ee_context_qkey.set(input.near(QKEY) as u32);

        let (guest, peer) = (&self.guests[side], &self.guests[1 - side]);
        let key_owner = if operation == O::SEND { peer } else { guest };
        (header.immediate_data).set(key_owner.key_to_invalidate(input));
        if self.service == ServiceType::UD {
            let number = peer.queues[CONNECTED].number;
            let (lid, gid, number) = match input.below(4) {
                0 => (MULTICAST_LID, MULTICAST_GID, 0xff_ffff),
                _ => (peer.lid(1), self.gids[1 - side][0], number),
            };
            (header.destination_qp_number).set((input.near(number) << 8) as u32);
            let mut vector = AddressVector::new_zeroed();
            (vector.lnh, vector.dlid) = (input.byte(), (input.near(lid) as u16).into());
            [vector.grh_word_3, vector.grh_word_4] = zerocopy::transmute!(gid);
            put(&mut entry, AddressVector::LAYOUT.base, &vector);
            guest.put_list(&mut entry, UD_SGE_OFFSET, lengths, input);
        } else if operation == O::FAST_REGISTER {
            put(
                &mut entry,
                FastRegister::LAYOUT.base,
                &guest.fast_register(input),
            );
        } else if matches!(operation, O::BIND_MW | O::BIND_TYPE_2) {
            let window = guest.keys[if operation == O::BIND_MW { 2 } else { 4 }];
            let ((address, key), mut bind) = (guest.place(input), Bind::new_zeroed());
            (bind.virtual_address, bind.lkey) = (address.into(), key.into());
            [bind.rkey, bind.old_rkey] = [(); 2].map(|()| (input.near(window) as u32).into());
            bind.length
                .set(input.near(lengths.iter().sum::<u64>()) as u32);
            bind.lr_ctl = input.byte() & BindRights::all().bits();
            put(&mut entry, Bind::LAYOUT.base, &bind);
        } else {
            let ((address, key), mut remote) = (peer.place(input), Remote::new_zeroed());
            (remote.remote_virtual_address, remote.rkey) = (address.into(), key.into());
            remote.atomic_1st_op_dma_len.set(input.byte().into());
            put(&mut entry, Remote::LAYOUT.base, &remote);
            guest.put_list(&mut entry, SGE_OFFSET, lengths, input);
        }
        put(&mut entry, 0, &header);
        self.guests[side].post(CONNECTED, 0, entry, input);
    }
}
