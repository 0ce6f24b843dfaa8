//! Making queues, and connecting them.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use ehca_driver::{
    self as driver, Address, Completion, Connection, Endpoint, Gid, Modify, Mtu, Path, QpOptions,
    QpState, Transport,
};
use ehca_mmio::Member;
use ehca_mmio::control::{QpBlock, QpMask};
use ehca_mmio::hypercall::{Opcode, ServiceType};

use super::{Call, Function};
use crate::adapter::{Adapter, Page};
use crate::check::most_in;
use crate::error::{Outcome, fail};
use crate::names::meaning;
use crate::types::{NUMBER, Type, named};
use crate::value::Value;

const DEPTH: u64 = 127;
const MAX_DEPTH: u32 = 32_767;
const QKEY: u64 = 0x1111_1111;
/// What an entry of each kind of ring counts against the memory limit.
const WQE_SIZE: u64 = 256;
const CQE_SIZE: u64 = 64;
const MAX_24_BITS: u32 = 0xff_ffff;

pub(crate) struct Cq {
    pub(crate) queue: driver::Cq,
    pub(crate) page: Page,
    /// A completion that `ready()` has taken from the ring, and that `poll()` gives next.
    pub(crate) peeked: Cell<Option<Completion>>,
}

pub(crate) struct Qp {
    pub(crate) queue: driver::Qp,
    pub(crate) page: Page,
    pub(crate) cq: Rc<Cq>,
    /// On UD, the peer's address, queue pair and Q_Key.
    pub(crate) peer: Cell<Option<(Address, u32, u32)>>,
    /// Known if `connect()` chose the peer.
    pub(crate) peer_adapter: RefCell<Option<Rc<Adapter>>>,
}

/// The members of the control block that have a bit in the mask, which is named alike.
fn attributes() -> impl Iterator<Item = (&'static Member, QpMask)> {
    let bit = |member: &Member| QpMask::from_name(&member.name.to_ascii_uppercase());
    (QpBlock::LAYOUT.members.iter()).filter_map(move |member| Some((member, bit(member)?)))
}

fn with_settings(function: Function) -> Function {
    let numbers = [
        ("port", 2),
        ("psn", MAX_24_BITS),
        ("timeout", 31),
        ("retry_count", 7),
        ("rnr_retry_count", 7),
        ("rnr_timer", 31),
        ("read_depth", 4),
        ("qkey", u32::MAX),
        ("grh", 1),
        ("alternate", 1),
    ];
    let function = function
        .option("mtu", named(Mtu::CONSTANTS))
        .most(Mtu::BYTES_4096.0);
    (numbers.into_iter()).fold(function, |f, (name, most)| {
        f.option(name, NUMBER).most(most)
    })
}

pub(super) fn functions() -> Vec<Function> {
    let modify = Function::new("modify", modify).takes("qp", Type::Qp);
    let modify = attributes().fold(modify, |function, (member, _)| match member.count {
        1 => {
            let ty = Type::Number(meaning(QpBlock::LAYOUT.name, member.name));
            function.option(member.name, ty).most(most_in(member.size))
        }
        _ => function.option(member.name, Type::Memory),
    });
    vec![
        Function::new("cq", |call| {
            let (adapter, entries) = (call.get("adapter").adapter(), call.get("entries").number());
            new_cq(call, &adapter, entries).map(Value::Cq)
        })
        .about("A completion queue of at least so many entries.")
        .takes("adapter", Type::Driven)
        .takes("entries", NUMBER)
        .most(u32::MAX)
        .gives(Type::Cq),
        Function::new("qp", qp)
            .about("A queue pair in RESET: RC, UC or UD. By default it is RC, holds 127 requests in each queue, and has a completion queue of its own.")
            .takes("adapter", Type::Driven)
            .may_take("transport", named(ServiceType::CONSTANTS))
            .most(u8::MAX)
            .option("depth", NUMBER)
            .most(MAX_DEPTH)
            .option("cq", Type::Cq)
            .option("pd", NUMBER)
            .gives(Type::Qp),
        with_settings(Function::new("connect", connect).takes("qp", Type::Qp).takes("peer", Type::Qp))
            .about("Takes both queue pairs to RTS, each aimed at the other. `alternate=1` loads a path between the other two ports, ready to arm."),
        with_settings(
            Function::new("connect_to", connect_to)
                .takes("qp", Type::Qp)
                .takes("lid", NUMBER)
                .most(u16::MAX)
                .takes("number", NUMBER)
                .most(MAX_24_BITS)
                .option("gid", Type::Memory),
        )
        .about("Takes one queue pair to RTS, aimed at somebody else's, such as a guest's. Both directions start at `psn`. `grh=1` needs the peer's `gid`."),
        modify.about("H_MODIFY_QP with these members of hcp_modify_qp_control_block, and their bits in the mask."),
        Function::new("query", query)
            .about("What H_QUERY_QP gives.")
            .takes("qp", Type::Qp)
            .gives(Type::Structure(&QpBlock::LAYOUT)),
    ]
}

fn new_cq(call: &mut Call<'_>, adapter: &Rc<Adapter>, entries: u64) -> Outcome<Rc<Cq>> {
    call.world.charge(entries * CQE_SIZE)?;
    let queue = adapter.driver().create_cq(entries as u32)?;
    let cq = Cq {
        page: adapter.page(queue.page().offset()),
        queue,
        peeked: None.into(),
    };
    Ok(call.world.keep(Value::Cq(cq.into())).cq())
}

fn qp(call: &mut Call<'_>) -> Outcome<Value> {
    let transport = match ServiceType(call.or("transport", 0) as u8) {
        ServiceType::RC => Transport::Rc,
        ServiceType::UC => Transport::Uc,
        ServiceType::UD => Transport::Ud,
        other => fail!("the transport is RC, UC or UD, not {other}"),
    };
    let (adapter, depth) = (call.get("adapter").adapter(), call.or("depth", DEPTH));
    // The adapter rounds each ring up.
    let slots = 2 * (depth.max(31) + 1).next_power_of_two();
    call.world.charge(slots * WQE_SIZE)?;
    let cq = match call.given("cq") {
        Some(cq) => cq.cq(),
        None => new_cq(call, &adapter, slots)?,
    };
    let options = QpOptions::default().transport(transport);
    let options = options.send_depth(depth as u32).receive_depth(depth as u32);
    let queue = (adapter.domain(call.or("pd", 0))).create_qp(&cq.queue, &cq.queue, &options)?;
    let qp = Qp {
        page: adapter.page(queue.page().offset()),
        queue,
        cq,
        peer: None.into(),
        peer_adapter: None.into(),
    };
    Ok(call.world.keep(Rc::new(qp).into()))
}

fn connect(call: &mut Call<'_>) -> Outcome<Value> {
    let (qp, peer) = (call.get("qp").qp(), call.get("peer").qp());
    if qp.queue.transport() != peer.queue.transport() {
        fail!("the two queue pairs have different transports");
    }
    aim(call, &qp, &peer.queue.endpoint()?)?;
    if !Rc::ptr_eq(&qp, &peer) {
        aim(call, &peer, &qp.queue.endpoint()?)?;
    }
    qp.peer_adapter.replace(Some(Rc::clone(&peer.page.adapter)));
    peer.peer_adapter.replace(Some(Rc::clone(&qp.page.adapter)));
    Ok(Value::Nothing)
}

fn connect_to(call: &mut Call<'_>) -> Outcome<Value> {
    if call.is_on("alternate") {
        fail!("load an alternate path to somebody else's queue pair with modify()");
    }
    let gid = match call.given("gid") {
        Some(gid) => gid_bytes(gid, size_of::<Gid>())?
            .try_into()
            .unwrap_or_default(),
        None if call.is_on("grh") => fail!("`grh=1` needs the peer's `gid`"),
        None => Gid::default(),
    };
    let peer = Endpoint {
        qp: call.get("number").number() as u32,
        lids: [call.get("lid").number() as u16; 2],
        gids: [gid; 2],
    };
    Ok(aim(call, &call.get("qp").qp(), &peer)?.into())
}

/// Takes `qp` to RTS with the call's settings.
fn aim(call: &Call<'_>, qp: &Qp, peer: &Endpoint) -> Outcome<()> {
    qp.peer_adapter.take();
    let (port, qkey) = (call.or("port", 1) as u8, call.or("qkey", QKEY) as u32);
    let settings = Connection::default()
        .port(port)
        .mtu(Mtu(call.or("mtu", Mtu::BYTES_4096.0.into()) as u8))
        .psn(call.or("psn", 0) as u32)
        .timeout(call.or("timeout", 14) as u8)
        .retry_count(call.or("retry_count", 7) as u8)
        .rnr_retry_count(call.or("rnr_retry_count", 7) as u8)
        .rnr_timer(call.or("rnr_timer", 12) as u8)
        .read_depth(call.or("read_depth", 4) as u8)
        .qkey(qkey)
        .grh(call.is_on("grh"))
        .alternate(call.is_on("alternate"));
    if qp.queue.transport() != Transport::Ud {
        return Ok(qp.queue.connect(peer, &settings)?);
    }
    qp.queue.start_datagrams(&settings)?;
    let side = usize::from(port - 1);
    let path = Path::to(peer.lids[side]);
    let path = if call.is_on("grh") || peer.is_on_ethernet() {
        path.global(peer.gids[side])
    } else {
        path
    };
    qp.peer.set(Some((
        qp.queue.context().create_address(port, &path)?,
        peer.qp,
        qkey,
    )));
    Ok(())
}

fn gid_bytes(value: &Value, size: usize) -> Outcome<Vec<u8>> {
    match value.memory() {
        view if view.length == size => view.read(),
        view => fail!("a GID has {size} bytes, not {}", view.length),
    }
}

fn modify(call: &mut Call<'_>) -> Outcome<Value> {
    let (qp, mut block, mut mask) = (
        call.get("qp").qp(),
        [0; size_of::<QpBlock>()],
        QpMask::empty(),
    );
    for (member, bit) in attributes() {
        let size = member.size * member.count;
        let bytes = match call.given(member.name) {
            None => continue,
            Some(Value::Number(number)) => number.to_be_bytes()[8 - size..].to_vec(),
            Some(gid) => gid_bytes(gid, size)?,
        };
        block[member.offset..][..size].copy_from_slice(&bytes);
        mask |= bit;
    }
    let args = [qp.queue.handle(), mask.bits()];
    (qp.page.adapter).call_with_block(Opcode::H_MODIFY_QP, &args, &block)?;
    if call.number("qp_state") == Some(QpState::RESET.0.into()) {
        // The driver must rewind its side of the rings too.
        qp.queue.modify(&Modify::to(QpState::RESET))?;
        let number = qp.queue.number();
        (qp.cq.peeked).update(|peeked| peeked.filter(|it| it.qp != number));
    }
    Ok(Value::Nothing)
}

fn query(call: &mut Call<'_>) -> Outcome<Value> {
    let (qp, empty) = (call.get("qp").qp(), [0; size_of::<QpBlock>()]);
    let block = (qp.page.adapter).call_with_block(Opcode::H_QUERY_QP, &[qp.queue.handle()], &empty);
    Ok(block?.into())
}
