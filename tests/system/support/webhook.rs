//! The far end of a webhook.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;

use serde_json::Value;

use super::wait_for;

/// Answers the first call with an error. Gives the bodies of the others.
pub fn hooks(listener: &TcpListener, count: usize) -> Vec<Value> {
    listener.set_nonblocking(true).unwrap();
    let serve = |status| {
        let mut reader = BufReader::new(wait_for("a webhook's call", || listener.accept().ok()).0);
        let head = Vec::from_iter(
            (&mut reader).lines().map(Result::unwrap).take_while(|it| !it.is_empty()),
        );
        let length = head.iter().find_map(|it| it.strip_prefix("content-length: ")).unwrap();
        let mut body = vec![0; length.parse().unwrap()];
        reader.read_exact(&mut body).unwrap();
        write!(reader.get_mut(), "HTTP/1.1 {status} x\r\ncontent-length: 0\r\n\r\n").unwrap();
        serde_json::from_slice(&body).unwrap()
    };
    serve(503);
    (0..count).map(|_| serve(200)).collect()
}
