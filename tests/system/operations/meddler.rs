//! A proxy that cuts, delays and repeats requests, and can share them among servers.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};
use std::thread::{sleep, spawn};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

pub struct Meddler {
    pub address: String,
    orders: Arc<Orders>,
}

#[derive(Default)]
struct Orders {
    /// In percent of the requests.
    faults: AtomicU32,
    made: AtomicU32,
    /// In bytes, or 0 for any.
    longest: AtomicU32,
}

impl Meddler {
    /// Each request goes to the next of `servers` that answers.
    pub fn start(servers: Vec<String>, seed: u64) -> Self {
        let (listener, orders) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::default());
        let (address, watched): (_, Weak<Orders>) =
            (listener.local_addr().unwrap().to_string(), Arc::downgrade(&orders));
        spawn(move || {
            let (mut random, mut servers) = (StdRng::seed_from_u64(seed), servers);
            for client in listener.incoming().flatten() {
                let Some(orders) = watched.upgrade() else { return };
                let is_fault = random.random_range(0..100) < orders.faults.load(Ordering::Relaxed);
                orders.made.fetch_add(is_fault.into(), Ordering::Relaxed);
                let longest = orders.longest.load(Ordering::Relaxed) as usize;
                let fault = is_fault.then(|| (random.random_range(0..4), random.random()));
                servers.rotate_left(1);
                let servers = servers.clone();
                spawn(move || relay(client, &servers, fault, longest));
            }
        });
        Self { address, orders }
    }

    pub fn meddle(&self, percent: u32) {
        self.orders.faults.store(percent, Ordering::Relaxed);
    }

    pub fn faults_made(&self) -> u32 {
        self.orders.made.load(Ordering::Relaxed)
    }

    pub fn refuse_over(&self, bytes: u32) {
        self.orders.longest.store(bytes, Ordering::Relaxed);
    }
}

fn read_request(client: &TcpStream) -> io::Result<Vec<u8>> {
    let (mut reader, mut head) = (BufReader::new(client), String::new());
    while !head.ends_with("\r\n\r\n") && reader.read_line(&mut head)? > 0 {}
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut request = head.replacen("\r\n", "\r\nconnection: close\r\n", 1).into_bytes();
    reader.take(length.unwrap_or(0)).read_to_end(&mut request).map(|_| request)
}

/// A fault is its kind, and how far into the message or the longest delay it strikes.
fn relay(
    mut client: TcpStream,
    servers: &[String],
    fault: Option<(u8, f64)>,
    longest: usize,
) -> io::Result<()> {
    let (request, (kind, share)) = (read_request(&client)?, fault.unzip());
    if (1..request.len()).contains(&longest) {
        return client.write_all(b"HTTP/1.1 413 Too Large\r\nconnection: close\r\n\r\n");
    }
    let part = |bytes: &[u8]| (bytes.len() as f64 * share.unwrap_or(1.0)) as usize;
    let delay = || sleep(Duration::from_secs(3).mul_f64(share.unwrap_or(0.0)));
    let send = |bytes: &[u8]| {
        let mut server = servers
            .iter()
            .find_map(|it| TcpStream::connect(it).ok())
            .ok_or(io::ErrorKind::NotConnected)?;
        server.write_all(bytes).map(|()| server)
    };
    let ask = || {
        let mut reply = Vec::new();
        send(&request)?.read_to_end(&mut reply).map(|_| reply)
    };
    match kind {
        Some(0) => send(&request[..part(&request)]).map(drop),
        Some(1) => ask().and_then(|reply| client.write_all(&reply[..part(&reply)])),
        Some(2) => {
            delay();
            client.write_all(&ask()?)
        }
        Some(_) => {
            client.write_all(&ask()?)?;
            drop(client);
            delay();
            ask().map(drop)
        }
        None => client.write_all(&ask()?),
    }
}
