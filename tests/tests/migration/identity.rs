//! What a stop means to an adapter's peers, and who has which LIDs after a restore.

use std::time::Duration;

use ehca_device::{Action, Adapter, Error, Fault, Kind, Memory, Subnet, Transport};
use ehca_driver::{Bench, Context, Status, Work};

use crate::assert_connected;

const HOUR: Duration = Duration::from_secs(3600);

fn impatient(transport: Transport) -> Bench {
    let builder = Bench::builder().transport(transport);
    builder.timeout(8).retry_count(0).build().unwrap()
}

fn spare(subnet: &Subnet) -> Adapter {
    let adapter = subnet.attach(Memory::new(), |_: u16| {}).unwrap();
    adapter.stop();
    adapter
}

fn stop_and_save(context: &Context) -> Vec<u8> {
    let adapter = context.adapter().unwrap();
    adapter.stop();
    adapter.save().unwrap()
}

fn lids(subnet: &Subnet) -> Vec<u16> {
    let adapters = subnet.status().adapters;
    adapters.iter().map(|it| it.ports[0].lid).collect()
}

#[test]
fn nothing_for_a_stopped_adapter_is_lost() {
    for transport in [Transport::Rc, Transport::Uc, Transport::Ud] {
        let Bench { subnet, a, b, .. } = impatient(transport);
        b.qp.post_receive(1, &[b.buffer.sge(..)]).unwrap();
        let saved = stop_and_save(&b.context);
        a.qp.post(a.send(a.buffer.sge(..100))).unwrap();
        subnet.advance(HOUR);
        assert_eq!(b.cq.poll().unwrap(), None);
        subnet.restore(&subnet.save().unwrap()).unwrap();

        let adapter = b.context.adapter().unwrap();
        adapter.restore(&saved).unwrap();
        adapter.start().unwrap();
        for side in [&a, &b] {
            side.cq.wait().unwrap().ok().unwrap();
        }
    }
}

#[test]
fn no_timer_runs_out_while_either_end_is_stopped() {
    for stopped in 0..2 {
        let builder = Bench::builder().timeout(8).retry_count(1);
        let Bench { subnet, a, b, .. } = builder.build().unwrap();
        let lost_ack = Fault::new(Action::Drop).kind(Kind::Acknowledge).nth(1);
        subnet.inject(lost_ack).unwrap();
        (a.qp
            .post(Work::write(a.buffer.sge(..8), b.buffer.remote(0))))
        .unwrap();
        subnet.settle();
        let adapter = subnet.adapter(stopped).unwrap();
        adapter.stop();
        subnet.advance(HOUR);
        adapter.start().unwrap();
        subnet.settle();
        assert_eq!(a.cq.poll().unwrap(), None, "the timer starts afresh");
        a.cq.wait().unwrap().ok().unwrap();
    }
}

#[test]
fn peers_stop_waiting_for_an_adapter_that_is_reset() {
    let Bench { subnet, a, b, .. } = impatient(Transport::Rc);
    stop_and_save(&b.context);
    a.qp.post(a.send(a.buffer.sge(..8))).unwrap();
    subnet.advance(HOUR);
    b.context.adapter().unwrap().reset();
    assert_eq!(a.cq.wait().unwrap().status, Status::RETRY_EXCEEDED);
}

#[test]
fn peers_go_on_waiting_for_the_source_when_its_target_dies() {
    let Bench { subnet, a, b, .. } = impatient(Transport::Rc);
    let target = spare(&subnet);
    target.restore(&stop_and_save(&b.context)).unwrap();
    (a.qp
        .post(Work::write(a.buffer.sge(..8), b.buffer.remote(0))))
    .unwrap();
    subnet.restore(&subnet.save().unwrap()).unwrap();
    drop(target);
    subnet.advance(HOUR);
    b.context.adapter().unwrap().start().unwrap();
    a.cq.wait().unwrap().ok().unwrap();
}

#[test]
fn only_an_adapter_that_is_unused_or_stopped_and_saved_gives_up_its_lids() {
    let elsewhere = Bench::new().unwrap();
    let saved = stop_and_save(&elsewhere.b.context);
    let Bench { subnet, a, b, .. } = Bench::new().unwrap();
    let (holder, target) = (b.context.adapter().unwrap(), spare(&subnet));
    assert!(matches!(
        target.restore(&saved),
        Err(Error::IdentityInUse(1))
    ));
    holder.stop();
    assert!(matches!(
        target.restore(&saved),
        Err(Error::IdentityInUse(1))
    ));
    holder.start().unwrap();
    assert_eq!(lids(&subnet), [2, 4, 6]);
    assert_connected(&a, &b);

    holder.reset();
    target.restore(&saved).unwrap();
    assert_eq!(lids(&subnet), [2, 6, 4]);
    // The LIDs that go with the next index are free.
    let _next = spare(&subnet);
    assert_eq!(lids(&subnet), [2, 6, 4, 8]);
}

#[test]
fn a_new_adapter_does_not_get_lids_that_a_restore_has_brought() {
    let elsewhere = Bench::new().unwrap();
    let subnet = Subnet::new();
    let target = spare(&subnet);
    target
        .restore(&stop_and_save(&elsewhere.b.context))
        .unwrap();
    let _next = spare(&subnet);
    assert_eq!(lids(&subnet), [4, 2]);
}

#[test]
fn a_pause_outlasts_a_stop() {
    let Bench { subnet, a, b, .. } = Bench::new().unwrap();
    let adapter = a.context.adapter().unwrap();
    assert!(adapter.save().is_err());
    adapter.pause();
    adapter.restore(&stop_and_save(&a.context)).unwrap();
    adapter.start().unwrap();
    assert!(subnet.status().adapters[0].paused);
    adapter.stop();
    adapter.resume();
    assert!(subnet.status().adapters[0].paused);
    adapter.start().unwrap();
    assert_connected(&a, &b);
}
