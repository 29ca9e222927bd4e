//! Where an MPI launcher starts several copies on a node, one works and the others wait for it.
//!
//! The one that works holds a socket with an abstract name, which needs no file and vanishes with
//! its process.

use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::{Duration, Instant};

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

/// How long after the latest copy one more is waited for.
const STRAGGLING: Duration = Duration::from_secs(3);
const LOOK_EVERY: Duration = Duration::from_millis(20);

/// The copy that works. The others end when it is dropped.
#[derive(Debug)]
pub struct Elected {
    listener: UnixListener,
    others: Vec<UnixStream>,
}

/// Gives `None` to the other copies, once the one that works has ended.
pub fn elect(key: &str) -> io::Result<Option<Elected>> {
    let address = SocketAddr::from_abstract_name(&key[..key.floor_char_boundary(100)])?;
    let give_up = Instant::now() + STRAGGLING;
    while Instant::now() < give_up {
        match UnixListener::bind_addr(&address) {
            Ok(listener) => return Ok(Some(Elected { listener, others: Vec::new() })),
            Err(error) if error.kind() != io::ErrorKind::AddrInUse => return Err(error),
            Err(_) => {}
        }
        if let Ok(mut stream) = UnixStream::connect_addr(&address) {
            // However the connection ends, the work on this node is over.
            let _ = stream.write_all(&std::process::id().to_le_bytes());
            let _ = stream.read_to_end(&mut Vec::new());
            break;
        }
        // The winner has the name, but does not listen yet.
        std::thread::sleep(LOOK_EVERY);
    }
    Ok(None)
}

impl Elected {
    /// Waits for up to `most` copies, takes over the cores that they are pinned to, and gives their
    /// number.
    pub fn gather(&mut self, most: u32) -> io::Result<u32> {
        self.listener.set_nonblocking(true)?;
        let (mut cores, mut latest) = (sched_getaffinity(Pid::from_raw(0))?, Instant::now());
        while self.others.len() + 1 < most as usize && latest.elapsed() < STRAGGLING {
            let Ok((mut stream, _)) = self.listener.accept() else {
                std::thread::sleep(LOOK_EVERY);
                continue;
            };
            let mut pid = [0; 4];
            stream.set_read_timeout(Some(STRAGGLING))?;
            stream.read_exact(&mut pid)?;
            let theirs = sched_getaffinity(Pid::from_raw(i32::from_le_bytes(pid)))?;
            (0..CpuSet::count())
                .filter(|&it| theirs.is_set(it) == Ok(true))
                .try_for_each(|it| cores.set(it))?;
            self.others.push(stream);
            latest = Instant::now();
        }
        sched_setaffinity(Pid::from_raw(0), &cores)?;
        Ok(self.others.len() as u32 + 1)
    }

    /// Undoes a launcher's pinning, as far as the job's cgroup allows.
    pub fn take_every_core(&self) -> io::Result<()> {
        let mut cores = CpuSet::new();
        (0..CpuSet::count()).try_for_each(|core| cores.set(core))?;
        Ok(sched_setaffinity(Pid::from_raw(0), &cores)?)
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use gleaner_workunits::random_hex;
    use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr};

    use super::*;

    #[test]
    fn a_copy_that_comes_before_the_winner_listens_is_still_counted() {
        let key = random_hex(8);
        let winner =
            socket::socket(AddressFamily::Unix, SockType::Stream, SockFlag::empty(), None).unwrap();
        socket::bind(winner.as_raw_fd(), &UnixAddr::new_abstract(key.as_bytes()).unwrap()).unwrap();
        let copy = std::thread::spawn(move || elect(&key).unwrap().is_none());
        // Nothing shows that it has been refused. If it comes later, the test only proves less.
        std::thread::sleep(5 * LOOK_EVERY);
        socket::listen(&winner, Backlog::MAXCONN).unwrap();
        let mut elected = Elected { listener: winner.into(), others: Vec::new() };
        assert_eq!(elected.gather(2).unwrap(), 2);
        drop(elected);
        assert!(copy.join().unwrap());
    }
}
