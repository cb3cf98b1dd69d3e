//! What a guest sends to the metadata service, as requests and as frames. It stays in memory.

use std::time::Duration;

use smoltcp::wire::TcpControl;

use super::choices::Choices;
use crate::config::MmdsVersion;
use crate::mmds::testing::{Client, SECRET, arp_request, segment, service};

fn request(choices: &mut Choices) -> Vec<u8> {
    let path = choices.pick(&[
        "latest/meta-data/a~1b",
        "latest/api/token",
        "latest/user-data",
        "/",
    ]);
    let mut bytes = Vec::from(format!(
        "{} /{path} HTTP/1.{}\r\n{}: {}\r\n\r\n",
        choices.pick(&["GET", "GET", "PUT", "HEAD"]),
        choices.below(2),
        choices.pick(&[
            "X-metadata-token-ttl-seconds",
            "X-metadata-token",
            "Content-Length"
        ]),
        choices.mostly(0)
    ));
    choices.damage(&mut bytes);
    bytes
}

/// Segments at the edges of the window and of the sequence space, while the guest takes nothing.
fn send_by_hand(choices: &mut Choices, client: &mut Client) {
    let first: i32 = choices.any();
    let ack = client.open_by_hand(first);
    for _ in 0..choices.pick(&[0, 63, 64]) {
        client.offer(&arp_request());
    }
    let near_an_edge = |choices: &mut Choices, from: i32| {
        let edge = choices.pick(&[0, 0, 0, 4096, i32::MIN, i32::MIN + 4096]);
        from.wrapping_add(edge + choices.pick(&[0, 0, 0, 1, 2]))
    };
    for _ in 0..choices.below(8) {
        use TcpControl::{Fin, None, Rst, Syn};
        let control = choices.pick(&[None, None, None, Fin, Fin, Syn, Rst]);
        let (number, ack) = (near_an_edge(choices, first), near_an_edge(choices, ack));
        let mut data = request(choices);
        data.resize(choices.pick(&[0, 0, 1, data.len(), 4096, 4097]), b'a');
        let ack = (!choices.one_in(8)).then_some(ack);
        client.offer(&segment(control, number, ack, &data));
    }
}

/// Nothing is read without a token, connections stay few, and the service works afterwards.
pub fn mmds(choices: &mut Choices) -> bool {
    let version = choices.pick(&[MmdsVersion::V1, MmdsVersion::V2]);
    let service = service(version, choices.any());
    let mut client = Client::new(service.clone());
    if choices.any() {
        send_by_hand(choices, &mut client);
    }
    let (mut handles, mut replies) = (vec![client.connect(80)], String::new());
    client.settle();
    while choices.remain() && handles.len() < 40 {
        let handle = choices.pick(&handles);
        match choices.below(10) {
            0 => handles.push(client.connect(choices.pick(&[80, 80, 81]))),
            1 if choices.any() => client.socket(handle).close(),
            2 if choices.one_in(4) => client.socket(handle).abort(),
            3 => client.now += Duration::from_millis(choices.any::<u16>().into()),
            4 => {
                let mut frame = arp_request();
                choices.damage(&mut frame);
                client.offer(&frame);
            }
            _ => drop(client.socket(handle).send_slice(&request(choices))),
        }
        client.step(|frame| {
            // Only the guest's, since the client's own stack is not on trial.
            if frame.starts_with(&[6; 6]) && choices.one_in(4) {
                let at = choices.below(frame.len().min(74));
                frame[at] = choices.any();
                choices.damage(frame);
            }
        });
        replies += &client.received(handle);
        let counters = service.counters();
        assert!(counters["connections_created"] - counters["connections_destroyed"] <= 30);
    }
    assert!(version == MmdsVersion::V1 || !replies.contains(SECRET));

    handles
        .iter()
        .for_each(|handle| client.socket(*handle).abort());
    client.settle();
    client.now += Duration::from_secs(60);
    // A changed frame may have opened a connection from the next port.
    let works = |_| (client.exchange("POST / HTTP/1.1\r\n\r\n")).starts_with("HTTP/1.1 405");
    assert!((0..32).any(works));
    replies.contains("HTTP/1.1 ")
}
