//! What a guest sends to the metadata service, as requests and as frames. It stays in memory.

use std::time::Duration;

use super::choices::Choices;
use crate::config::MmdsVersion;
use crate::mmds::testing::{Client, SECRET, arp_request, service};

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

/// Nothing is read without a token, connections stay few, and the service works afterwards.
pub fn mmds(choices: &mut Choices) -> bool {
    let version = choices.pick(&[MmdsVersion::V1, MmdsVersion::V2]);
    let service = service(version, choices.any());
    let mut client = Client::new(service.clone());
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
