//! Management datagrams: between QP1s, and to the subnet administrator.

use ehca_driver::*;

use crate::support::*;

const MANAGER_LID: u16 = 1;
const MAD_SIZE: usize = 256;
const RECORD: usize = 56;

/// Port 1's QP1, with a buffer.
struct Agent<'a>(&'a Qp, Buffer);

impl<'a> Agent<'a> {
    fn on(context: &'a Context) -> Result<Self> {
        let qp = context.qp1(1)?;
        let agent = Self(qp, qp.pd().allocate(4096)?);
        for id in 0..4 {
            let start = 512 * (id + 1);
            qp.post_receive(
                start as u64,
                &[agent.1.sge(start..start + GRH_SPACE + MAD_SIZE)],
            )?;
        }
        Ok(agent)
    }

    fn send(&self, lid: u16, mad: &[u8], pkey_index: u16) -> Result<()> {
        let address = self.0.context().create_address(1, &Path::to(lid))?;
        self.1.write(0, mad);
        let work = Work::datagram(self.1.sge(..mad.len()), &address, 1, QP1_QKEY);
        self.0.post(work.pkey_index(pkey_index).signalled(false))
    }

    fn receive(&self) -> Result<Option<(Completion, Vec<u8>)>> {
        let Some(done) = self.0.send_cq().wait_for(SECOND)? else {
            return Ok(None);
        };
        let start = done.ok()?.id as usize;
        Ok(Some((
            done,
            self.1
                .to_vec(start + GRH_SPACE..start + done.length as usize),
        )))
    }

    /// The administrator's reply.
    fn ask(&self, request: &[u8]) -> Result<Vec<u8>> {
        self.send(MANAGER_LID, request, 0)?;
        let (done, reply) = self.receive()?.expect("a reply");
        assert_eq!((done.source_lid, done.source_qp), (MANAGER_LID, 1));
        assert_eq!((reply.len(), &reply[8..18]), (MAD_SIZE, &request[8..18]));
        Ok(reply)
    }
}

fn request(method: u8, attribute: u8, mask: u64, record: &[&[u8]]) -> Vec<u8> {
    let mut mad = vec![0; RECORD];
    mad[..4].copy_from_slice(&[1, 3, 2, method]);
    mad[8..18].copy_from_slice(&[1, 2, 3, 4, 5, 6, 7, 8, 0, attribute]);
    mad[48..].copy_from_slice(&mask.to_be_bytes());
    mad.extend(record.concat());
    mad.resize(MAD_SIZE, 0);
    mad
}

#[test]
fn a_datagram_passes_between_two_qp1s_in_any_partition() -> Result<()> {
    let Bench { subnet, a, b, .. } = Bench::new()?;
    subnet.set_pkeys(0, 1, &[0xffff, 0x8005]).unwrap();
    subnet.set_pkeys(1, 1, &[0xffff, 0x8004, 0x8005]).unwrap();
    let (from, to) = (Agent::on(&a.context)?, Agent::on(&b.context)?);
    let mut connect_request = request(0x03, 0x10, 0, &[b"private"]);
    connect_request[1] = 7;
    for (sent_index, matched_index) in [(0, 0), (1, 2)] {
        from.send(b.context.lid(1)?, &connect_request, sent_index)?;
        let (done, mad) = to.receive()?.unwrap();
        assert_eq!(mad, connect_request);
        assert_eq!((done.source_lid, done.source_qp), (a.context.lid(1)?, 1));
        assert_eq!(done.pkey_index, matched_index);
    }
    Ok(())
}

#[test]
fn a_path_record_exists_while_the_destination_is_up() -> Result<()> {
    let Bench { subnet, a, b, .. } = Bench::new()?;
    let agent = Agent::on(&a.context)?;
    let query = request(
        0x01,
        0x35,
        0xc,
        &[&[0; 8], &b.context.gid(2, 0)?, &a.context.gid(1, 0)?],
    );
    let reply = agent.ask(&query)?;
    assert_eq!(reply[3..6], [0x81, 0, 0]);
    let lids = [b.context.lid(2)?, a.context.lid(1)?].map(u16::to_be_bytes);
    assert_eq!(reply[RECORD + 40..][..4], *lids.as_flattened());

    subnet.set_link(1, 2, false).unwrap();
    assert_eq!(agent.ask(&query)?[3..6], [0x81, 3, 0]);
    Ok(())
}

#[test]
fn the_broadcast_group_can_be_joined_used_and_left() -> Result<()> {
    let Bench { subnet, a, b, .. } = Bench::builder().transport(Transport::Ud).build()?;
    let agent = Agent::on(&b.context)?;
    let mgid = 0xff12_401b_ffff_0000_0000_0000_ffff_ffff_u128.to_be_bytes();
    let record: [&[u8]; 4] = [&mgid, &b.context.gid(1, 0)?, &[0; 16], &[1]];
    let joined = agent.ask(&request(0x02, 0x38, 0x1_0003, &record))?;
    assert_eq!(joined[3..6], [0x81, 0, 0]);
    let mlid = u16::from_be_bytes([joined[RECORD + 36], joined[RECORD + 37]]);

    b.qp.attach(mgid, mlid)?;
    b.qp.post_receive(1, &[b.buffer.sge(..)])?;
    let group = a.context.create_address(1, &Path::to(mlid).global(mgid))?;
    a.qp.post(Work::datagram(
        a.buffer.sge(..4096),
        &group,
        0xff_ffff,
        QKEY,
    ))?;
    assert_eq!(outcomes(&b.cq), [(1, Status::SUCCESS)]);

    // A port that goes down is no longer a member, so it has nothing to leave.
    subnet.set_link(1, 1, false).unwrap();
    subnet.set_link(1, 1, true).unwrap();
    let leave = request(0x15, 0x38, 0x1_0003, &record);
    assert_eq!(agent.ask(&leave)?[3..6], [0x95, 2, 0]);
    agent.ask(&request(0x02, 0x38, 0x1_0003, &record))?;
    assert_eq!(agent.ask(&leave)?[3..6], [0x95, 0, 0]);
    Ok(())
}

#[test]
fn other_requests_are_unsupported_and_junk_gets_no_reply() -> Result<()> {
    let Bench { a, .. } = Bench::new()?;
    let agent = Agent::on(&a.context)?;
    let service_record = request(0x01, 0x31, 0, &[]);
    assert_eq!(agent.ask(&service_record)?[3..6], [0x81, 0, 0x0c]);
    for junk in [&service_record[..20], &request(0x81, 0x35, 0, &[])] {
        agent.send(MANAGER_LID, junk, 0)?;
        assert_eq!(agent.receive()?, None);
    }
    Ok(())
}

#[test]
fn a_node_record_is_found_by_any_member() -> Result<()> {
    let Bench { a, b, .. } = Bench::new()?;
    let (agent, guid) = (Agent::on(&a.context)?, &b.context.gid(2, 0)?[8..]);
    let reply = agent.ask(&request(0x01, 0x11, 1 << 8, &[&[0; 24], guid]))?;
    assert_eq!(reply[3..6], [0x81, 0, 0]);
    assert_eq!(reply[RECORD..][..2], b.context.lid(2)?.to_be_bytes());
    assert_eq!(agent.ask(&request(0x01, 0x11, 0, &[]))?[4..6], [4, 0]);
    assert_eq!(
        agent.ask(&request(0x01, 0x11, 1, &[&[9, 9]]))?[4..6],
        [3, 0]
    );
    Ok(())
}

#[test]
fn a_long_table_follows_its_acknowledgements_across_a_restore() -> Result<()> {
    let Bench {
        subnet, a, b: _b, ..
    } = Bench::new()?;
    let (agent, query) = (Agent::on(&a.context)?, request(0x12, 0x11, 0, &[]));
    let acknowledge = |received, window| {
        let mut mad = query.clone();
        mad[24..36].copy_from_slice(&[1, 2, 1, 0, 0, 0, 0, received, 0, 0, 0, window]);
        agent.send(MANAGER_LID, &mad, 0)
    };
    // The switch and four ports have a record of 112 bytes each, and each segment repeats 20 bytes of header.
    let first = agent.ask(&query)?;
    assert_eq!(first[24..36], [1, 1, 0xfb, 0, 0, 0, 0, 1, 0, 0, 2, 108]);
    assert_eq!(agent.receive()?, None);
    subnet.restore(&subnet.save().unwrap()).unwrap();

    acknowledge(1, 2)?;
    acknowledge(1, 2)?;
    let second = agent.receive()?.unwrap().1;
    assert_eq!(agent.receive()?, None);
    acknowledge(2, 66)?;
    let third = agent.receive()?.unwrap().1;
    assert_eq!(third[24..36], [1, 1, 0xfd, 0, 0, 0, 0, 3, 0, 0, 0, 180]);
    let table = [first, second, third]
        .map(|segment| segment[RECORD..].to_vec())
        .concat();
    let lids: Vec<_> = table.chunks_exact(112).map(|record| record[1]).collect();
    assert_eq!(lids, [1, 2, 3, 4, 5]);
    Ok(())
}
