//! `ehca replay --timeline`.

use serde_json::Value;
use tempfile::TempDir;

use crate::ehca;

const SCRIPT: &str =
    "let a = adapter()\nlet b = adapter()\nlet qa = qp(a)\nlet qb = qp(b)\nconnect(qa, qb)
    let inbox = buffer(b, 64)
    receive(qb, inbox, id=7)\nreceive(qb, inbox, id=8)
    fault(DROP, kind=SEND, nth=1)
    send(qa, \"one\", id=1)\nwrite(qa, \"two\", inbox, id=2)
    advance(1s)";

#[test]
fn requests_are_spans_and_delivered_packets_are_arrows() {
    let folder = TempDir::new().unwrap();
    let [recording, picture] =
        ["r", "t.json"].map(|name| folder.path().join(name).to_str().unwrap().to_owned());
    ehca(&["run", "--record", &recording, "-"], SCRIPT).assert(0, "ok");
    ehca(&["replay", &recording, "--timeline", &recording], "").assert(2, "the recording itself");
    ehca(&["replay", &recording, "--timeline", &picture], "").assert(0, "as recorded");
    let document: Value = serde_json::from_slice(&std::fs::read(picture).unwrap()).unwrap();
    let events = document["traceEvents"].as_array().unwrap();
    let named = |name: &'static str| events.iter().filter(move |event| event["name"] == name);
    let track = |event: &Value| {
        &named("process_name")
            .find(|it| it["pid"] == event["pid"])
            .unwrap()["args"]["name"]
    };

    for (name, place, outcome) in [
        ("SEND 0x1", "hca0 QP 6", "SUCCESS"),
        ("RDMA_WRITE 0x2", "hca0 QP 6", "SUCCESS"),
        ("RECV 0x7", "hca1 QP 6", "SUCCESS"),
        ("not read yet", "hca1 QP 6", "no completion"),
    ] {
        let span = named(name).next().expect(name);
        assert_eq!(
            (track(span), &span["args"]["outcome"]),
            (&place.into(), &outcome.into())
        );
    }
    let [send, write] = ["SEND 0x1", "RDMA_WRITE 0x2"].map(|name| named(name).next().unwrap());
    assert_ne!(send["tid"], write["tid"], "they overlap");

    let count = |phase: &str| named("packet").filter(|event| event["ph"] == phase).count();
    let marks = |word| {
        events
            .iter()
            .filter(|it| it["name"].as_str().unwrap().starts_with(word))
            .count()
    };
    // The write that follows the lost send is out of sequence, and is dropped too.
    assert_eq!(
        [marks("sent"), marks("dropped"), count("s"), count("f")],
        [6, 2, 4, 4]
    );
}
