//! HTTP, below the routes.

use std::io::Write;
use std::net::Shutdown;

use crate::harness::Vmm;

const GET: &str = "GET / HTTP/1.1\r\n\r\n";

#[test]
fn a_connection_takes_many_requests_in_any_pieces() {
    let vmm = Vmm::start("");
    let mut client = vmm.connect();
    client.send(&GET.repeat(500));
    for _ in 0..500 {
        let head = client.reply().head;
        assert!(head.starts_with("HTTP/1.1 200 \r\nServer: Firecracker API\r\n"));
    }
    client.send("PUT /entropy HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n");
    assert_eq!(client.reply().status, 100);
    client.send("{");
    vmm.get("/");
    client.send("}GET http://localhost/version HTTP/1.1\r\n\r\n");
    client.0.get_ref().shutdown(Shutdown::Write).unwrap();
    assert_eq!((client.reply().status, client.reply().status), (204, 200));
    assert!(client.is_closed());
}

#[test]
fn clients_that_stall_hold_up_nobody() {
    let vmm = Vmm::start("");
    let mut silent = vmm.connect();
    silent.send("PUT /entropy HTTP/1.1\r\nContent-Length: 2\r\n\r\n{");

    let deaf = vmm.connect();
    let mut stream = deaf.0.get_ref();
    stream.set_nonblocking(true).unwrap();
    // The VMM stops reading from it, so this ends.
    while stream.write(GET.repeat(100).as_bytes()).is_ok() {}
    // Each of these gives it a turn, and their replies would overfill its socket.
    (0..2000).for_each(|_| drop(vmm.get("/")));

    silent.send("}");
    assert_eq!(silent.reply().status, 204);
}

#[test]
fn an_eleventh_connection_gets_503() {
    let vmm = Vmm::start("");
    let mut clients: Vec<_> = (0..10).map(|_| vmm.connect()).collect();
    for client in &mut clients {
        assert_eq!(client.request("GET /", "").status, 200);
    }
    let reply = vmm.connect().reply();
    assert!(reply.status == 503 && reply.body["error"].is_string());
    let mut last = clients.pop().unwrap();
    last.send("GET / HTTP/1.1\r\nConnection: close\r\n\r\n");
    assert!(last.reply().status == 200 && last.is_closed());
    vmm.get("/");
}

#[test]
fn what_is_no_request_gets_an_error_and_is_closed() {
    let vmm = Vmm::start("--http-api-max-payload-size 2");
    vmm.accepts("PUT /entropy", "{}");
    for (text, cause) in [
        ("hello\r\n\r\n", "malformed"),
        (
            "PUT / HTTP/1.1\r\nContent-Length: 3\r\n\r\n",
            "payload-size",
        ),
    ] {
        let mut client = vmm.connect();
        client.send(text);
        let reply = client.reply();
        assert_eq!(reply.status, 400);
        assert!(reply.body["error"].as_str().unwrap().contains(cause));
        assert!(client.is_closed());
    }
}
