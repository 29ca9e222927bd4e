//! Gives a program a world of its own: its own processes, files and network. It needs no rights but
//! a user namespace.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};
use nix::sys::statvfs::statvfs;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork, getegid, geteuid};
use nix::{NixPath, libc};
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};
use serde::{Deserialize, Serialize};

/// The program has its own of these.
const PRIVATE: [&str; 3] = ["/dev", "/proc", "/tmp"];
const DEVICE_LINKS: [(&str, &str); 4] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
];
const NO_PRIVILEGES: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Isolation {
    pub has_network: bool,
    /// The symbolic links on the way to what may be read, each with its target.
    pub links: BTreeMap<PathBuf, PathBuf>,
}

/// What one program gets to see.
pub struct View<'a> {
    pub readable: &'a [PathBuf],
    pub devices: &'a [PathBuf],
    /// The last of them also holds its `/tmp`.
    pub own: &'a [PathBuf],
    pub may_write_to_proc: bool,
}

/// Makes a keeper the first process of a new set, which neither sees nor signals any other. The
/// caller's own process stays outside, and ends with it. Gives its id as the worker sees it.
#[expect(unsafe_code, reason = "only a fork enters a new PID namespace")]
pub fn part_from_other_processes() -> io::Result<i32> {
    let (user, group) = (geteuid(), getegid());
    unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWNS)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
    fs::write("/proc/self/gid_map", format!("{group} {group} 1"))?;
    // SAFETY: a keeper has one thread.
    if let ForkResult::Parent { child } = unsafe { fork() }? {
        std::process::exit(i32::from(waitpid(child, None) != Ok(WaitStatus::Exited(child, 0))));
    }
    let outer = procfs::process::Process::myself().map_err(io::Error::other)?.pid;
    // The kernel wants the new one to treat access times as the old one does.
    let times = MountFlags::NOATIME | MountFlags::NODIRATIME;
    let old = MountFlags::from_bits_truncate(statvfs("/proc")?.flags().bits() as u32);
    mount::mount(
        "proc",
        "/proc",
        "proc",
        NO_PRIVILEGES | MountFlags::NOEXEC | (old & times),
        None,
    )?;
    Ok(outer)
}

impl Isolation {
    /// For a child of a keeper that has [parted from other processes](part_from_other_processes).
    pub fn enter(&self, view: &View) -> io::Result<()> {
        let folder = std::env::current_dir()?;
        unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWIPC)?;
        mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
        let root = self.build_root(view)?;
        std::env::set_current_dir(root)?;
        nix::unistd::pivot_root(".", ".")?;
        mount::unmount(".", UnmountFlags::DETACH)?;
        std::env::set_current_dir(folder)?;
        if !self.has_network {
            unshare(CloneFlags::CLONE_NEWNET)?;
            bring_up_loopback()?;
        }
        close_side_doors().map_err(io::Error::other)
    }

    /// Everything keeps its path.
    fn build_root(&self, view: &View) -> io::Result<PathBuf> {
        let temporary = view.own.last().ok_or(io::ErrorKind::InvalidInput)?;
        let (root, tmp) = (temporary.join(".root"), temporary.join(".tmp"));
        let inside = |path: &Path| root.join(path.strip_prefix("/").unwrap_or(path));
        let make_place = |path: &Path, is_a_folder: bool| {
            let place = inside(path);
            match is_a_folder {
                true => fs::create_dir_all(&place)?,
                false if place.exists() => {}
                false => fs::create_dir_all(place.with_file_name(""))
                    .and_then(|()| File::create(&place).map(drop))?,
            }
            io::Result::Ok(place)
        };
        [&root, &tmp].into_iter().try_for_each(fs::create_dir_all)?;
        mount::mount("tmpfs", &root, "tmpfs", NO_PRIVILEGES, c"mode=755")?;
        mount::mount_bind(&tmp, make_place("/tmp".as_ref(), true)?)?;
        mount::mount(
            "tmpfs",
            make_place("/dev/shm".as_ref(), true)?,
            "tmpfs",
            NO_PRIVILEGES,
            c"size=25%",
        )?;
        let proc = make_place("/proc".as_ref(), true)?;
        mount::mount_bind("/proc", &proc)?;
        if !view.may_write_to_proc {
            make_read_only(&proc, libc::AT_RECURSIVE)?;
        }

        let readable =
            view.readable.iter().filter(|it| !PRIVATE.iter().any(|own| *it == Path::new(own)));
        for path in readable.chain(view.devices).filter(|it| it.exists()) {
            let place = make_place(path, path.is_dir())?;
            mount::mount_bind_recursive(path, &place)?;
            // A device still works so, but its mode cannot change.
            make_read_only(&place, libc::AT_RECURSIVE)?;
        }
        for path in view.own {
            mount::mount_bind(path, make_place(path, true)?)?;
        }
        let links = self.links.iter().map(|(link, target)| (&**link, &**target));
        for (link, target) in
            DEVICE_LINKS.map(|(a, b)| (Path::new(a), Path::new(b))).into_iter().chain(links)
        {
            // It may be there already, as part of a folder.
            let _ = fs::create_dir_all(inside(link).with_file_name(""))
                .and_then(|()| symlink(target, inside(link)));
        }
        make_read_only(&root, 0).map(|()| root)
    }
}

#[expect(unsafe_code, reason = "neither nix nor rustix has mount_setattr")]
fn make_read_only(path: &Path, flags: i32) -> io::Result<()> {
    // `struct mount_attr`: what to set, what to clear, the propagation, and a user namespace.
    let attributes: [u64; 4] = [libc::MOUNT_ATTR_RDONLY, 0, 0, 0];
    let (call, size) = (libc::SYS_mount_setattr, size_of_val(&attributes));
    // SAFETY: both pointers outlive the call, which only reads them.
    let outcome = path.with_nix_path(|path| unsafe {
        libc::syscall(call, libc::AT_FDCWD, path.as_ptr(), flags, attributes.as_ptr(), size)
    })?;
    Ok(Errno::result(outcome).map(drop)?)
}

/// MPI and Python's managers talk to themselves through it.
#[expect(unsafe_code, reason = "there is no safe way to set an interface's flags")]
fn bring_up_loopback() -> io::Result<()> {
    let socket = socket(AddressFamily::Inet, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
    // SAFETY: zeros are a valid `ifreq`, and the call only reads it.
    let outcome = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
        request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
        libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &raw const request)
    };
    Ok(Errno::result(outcome).map(drop)?)
}

/// No namespace parts the kernel's keyrings, or a virtual machine's sockets to its host. `io_uring`
/// could open those past the filter.
fn close_side_doors() -> seccompiler::Result<()> {
    let vsock =
        SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, libc::AF_VSOCK as u64)?;
    let calls =
        [libc::SYS_keyctl, libc::SYS_add_key, libc::SYS_request_key, libc::SYS_io_uring_setup];
    let mut rules = BTreeMap::from(calls.map(|call| (call, Vec::new())));
    rules.insert(libc::SYS_socket, vec![SeccompRule::new(vec![vsock])?]);
    let (refusal, processor) =
        (SeccompAction::Errno(libc::EPERM as u32), std::env::consts::ARCH.try_into()?);
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refusal, processor)?;
    seccompiler::apply_filter(&BpfProgram::try_from(filter)?)
}
