//! The keeper process: one thread and one `poll`.

use std::collections::VecDeque;
use std::ffi::CStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use gleaner_protocol::peek::PEEK_BYTES;
use gleaner_workunits::Size;
use gleaner_workunits::job::{SignalTarget, StopSignal};
use gleaner_workunits::output::{STDERR_END, STDOUT_END, Streams};
use nix::errno::Errno;
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, UsageWho, getrlimit, getrusage, setrlimit};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, kill, sigaction};
use nix::sys::time::TimeValLike;
use nix::sys::wait::WaitStatus;
use nix::unistd::Pid;

use super::protocol::{self, Exit, KeeperCommand, Launch, Notice, Termination, Turn};
use super::stream::Stream;
use super::tree;
use crate::confinement::{Confinement, isolation};
use crate::{fence, scratch};

pub const NAME: &CStr = c"unit-keeper";

/// While killing, how often to look for processes that were forked meanwhile.
const KILL_ROUND_MS: u16 = 10;

/// How often a deadline is looked at. A longer `poll` would not count the time that the node sleeps.
const DEADLINE_ROUND_MS: u16 = 500;

/// The longest that a launch waits for those before it.
const SERIES_MS: u16 = 100;

/// Serves the worker on standard input and output, and cleans up when it has gone.
pub fn keep(is_isolated: bool) -> io::Result<()> {
    nix::sys::prctl::set_name(NAME)?;
    // A batch system signals the keeper too. A handler, unlike an ignore, is not passed on.
    use Signal::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU};
    for signal in [SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGXCPU] {
        shrug_off(signal, false)?;
    }
    if is_isolated {
        let parted = isolation::part_from_other_processes();
        let notice = parted.as_ref().map_or_else(not_started, |&pid| Notice::Isolated(pid));
        io::stdout().write_all(&protocol::line(&notice)?)?;
        if parted.is_err() {
            return Ok(());
        }
    }
    nix::sys::prctl::set_child_subreaper(true)?;
    let (child_exits, wake) = UnixStream::pair()?;
    child_exits.set_nonblocking(true)?;
    signal_hook::low_level::pipe::register(signal_hook::consts::SIGCHLD, wake)?;

    let mut keeper = Keeper {
        commands: File::from(io::stdin().as_fd().try_clone_to_owned()?),
        notices: File::from(io::stdout().as_fd().try_clone_to_owned()?),
        child_exits,
        unread: Vec::new(),
        buffer: vec![0; 64 << 10],
        root: None,
        program: None,
        turn: 0,
        series: VecDeque::new(),
        series_end: Instant::now(),
        unsaid: Vec::new(),
    };
    let failure = keeper.serve().err();
    if keeper.program.is_some() {
        tree::kill_all_except(&Default::default());
    }
    if let Some(root) = keeper.root {
        scratch::remove_tree(&root);
    }
    use io::ErrorKind::{BrokenPipe, ConnectionReset};
    failure
        .filter(|error| !matches!(error.kind(), BrokenPipe | ConnectionReset))
        .map_or(Ok(()), Err)
}

fn has_passed(deadline: Option<Duration>) -> bool {
    deadline.is_some_and(|deadline| fence::uptime() >= deadline)
}

fn not_started(error: &io::Error) -> Notice {
    Notice::NotStarted { errno: error.raw_os_error(), message: error.to_string() }
}

/// Makes the signal harmless to the keeper; with `inherit`, also to the programs that it starts.
#[expect(unsafe_code, reason = "there is no safe way to ignore a signal")]
fn shrug_off(signal: Signal, inherit: bool) -> io::Result<()> {
    extern "C" fn nothing(_: i32) {}
    let handler = if inherit { SigHandler::SigIgn } else { SigHandler::Handler(nothing) };
    // SAFETY: the handler does nothing, and the one that it replaces is never called.
    unsafe { sigaction(signal, &SigAction::new(handler, SaFlags::SA_RESTART, SigSet::empty())) }?;
    Ok(())
}

struct Keeper {
    commands: File,
    notices: File,
    child_exits: UnixStream,
    unread: Vec<u8>,
    buffer: Vec<u8>,
    root: Option<PathBuf>,
    program: Option<Program>,
    turn: Turn,
    /// The launches that are still to be made, and when they are withdrawn.
    series: VecDeque<Launch>,
    series_end: Instant,
    /// Notices wait here during a series, so that the worker wakes once for all.
    unsaid: Vec<u8>,
}

struct Program {
    main: Pid,
    exit: Option<Exit>,
    killing: bool,
    was_asked: bool,
    deadline: Option<Duration>,
    launched: Instant,
    cpu_before: Duration,
    peak_memory: Size,
    stdout: Stream,
    stderr: Stream,
}

impl Keeper {
    fn serve(&mut self) -> io::Result<()> {
        loop {
            let has_commands = self.wait()?;
            // Before any command, so that a program that has exited is not taken for one that was stopped.
            self.tend_program()?;
            if has_commands {
                let count = self.commands.read(&mut self.buffer)?;
                if count == 0 {
                    return Ok(());
                }
                self.unread.extend_from_slice(&self.buffer[..count]);
                while let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                    let (turn, command) =
                        serde_json::from_slice(self.unread.drain(..=end).as_slice())?;
                    self.obey(turn, command)?;
                }
            }
            self.go_on()?;
        }
    }

    fn go_on(&mut self) -> io::Result<()> {
        while self.program.is_none()
            && let Some(launch) = self.series.pop_front()
        {
            match Program::launch(&launch) {
                Ok(program) => self.program = Some(program),
                Err(error) => self.tell(&not_started(&error))?,
            }
        }
        if Instant::now() >= self.series_end {
            self.withdraw()?;
        }
        match self.series.is_empty() {
            true => self.notices.write_all(self.unsaid.drain(..).as_slice()),
            false => Ok(()),
        }
    }

    /// Only while a program runs, since the worker looks to each launch's end for the start of the next.
    fn withdraw(&mut self) -> io::Result<()> {
        if self.series.is_empty() {
            return Ok(());
        }
        self.series.clear();
        self.tell(&Notice::Withdrawn)
    }

    /// Sleeps until something happens, and says whether there are commands to read.
    fn wait(&self) -> io::Result<bool> {
        let streams = self.program.iter().flat_map(|program| [&program.stdout, &program.stderr]);
        let pipes = streams.filter_map(Stream::pipe);
        let watched = [self.commands.as_fd(), self.child_exits.as_fd()].into_iter().chain(pipes);
        let mut watched: Vec<_> =
            watched.map(|fd: BorrowedFd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let timeout = match &self.program {
            Some(Program { killing: true, .. }) => KILL_ROUND_MS.into(),
            _ if !self.series.is_empty() => SERIES_MS.into(),
            Some(Program { deadline: Some(_), .. }) => DEADLINE_ROUND_MS.into(),
            _ => PollTimeout::NONE,
        };
        match poll(&mut watched, timeout) {
            Ok(_) => Ok(watched[0].any().unwrap_or(true)),
            Err(Errno::EINTR) => Ok(false),
            Err(errno) => Err(errno.into()),
        }
    }

    fn tell(&mut self, notice: &Notice) -> io::Result<()> {
        self.turn += Turn::from(notice.ends_a_launch());
        self.unsaid.extend(protocol::line(notice)?);
        Ok(())
    }

    fn tend_program(&mut self) -> io::Result<()> {
        // The bytes only woke the keeper; `wait4` says what happened.
        let _ = self.child_exits.read(&mut self.buffer);
        let Some(mut program) = self.program.take() else { return Ok(()) };
        let was_running = program.exit.is_none();
        let all_gone = program.reap();
        program.stdout.drain(&mut self.buffer);
        program.stderr.drain(&mut self.buffer);
        if all_gone {
            return self.tell(&Notice::Gone(program.termination()));
        }
        program.killing |= program.stdout.failure.is_some() || has_passed(program.deadline);
        if program.killing {
            tree::signal(Signal::SIGKILL);
        }
        let main_exited = was_running && program.exit.is_some();
        self.program = Some(program);
        if main_exited { self.tell(&Notice::MainExited) } else { Ok(()) }
    }

    fn obey(&mut self, turn: Turn, command: KeeperCommand) -> io::Result<()> {
        // The launch that is due is made first, since its attempt will be the next to listen.
        self.go_on()?;
        self.withdraw()?;
        if turn != self.turn {
            return Ok(());
        }
        match (command, &mut self.program) {
            (KeeperCommand::Serve { root, open_files }, _) => {
                self.root = Some(root.into());
                let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
                setrlimit(Resource::RLIMIT_NOFILE, open_files.min(most), most)?;
            }
            (KeeperCommand::Launch(series), None) => {
                self.series = series.into();
                self.series_end = Instant::now() + Duration::from_millis(SERIES_MS.into());
            }
            (KeeperCommand::Launch(_), Some(_)) => {
                return Err(io::Error::other("a program is running already"));
            }
            (_, None) => {}
            (KeeperCommand::Ask { signal, target }, Some(program)) => program.ask(signal, target),
            (KeeperCommand::Kill, Some(program)) => {
                program.killing = true;
                tree::signal(Signal::SIGKILL);
            }
            (KeeperCommand::Postpone(deadline), Some(program)) => program.deadline = Some(deadline),
            (KeeperCommand::Freeze, Some(Program { stdout, .. })) => {
                let still = tree::freeze(|| stdout.wait_for_a_lull(&mut self.buffer));
                // A checkpoint holds all that was printed before it.
                stdout.drain(&mut self.buffer);
                let is_whole = stdout.failure.is_none();
                self.tell(&Notice::Still(still && is_whole))?;
            }
            (KeeperCommand::Thaw, Some(_)) => {
                let still = tree::all_still();
                tree::signal(Signal::SIGCONT);
                self.tell(&Notice::Still(still))?;
            }
            (KeeperCommand::Peek, Some(Program { stdout, stderr, .. })) => {
                let [stdout, stderr] =
                    [stdout, stderr].map(|stream| stream.capture.latest(PEEK_BYTES));
                self.tell(&Notice::Latest(Streams { stdout, stderr }))?;
            }
        }
        Ok(())
    }
}

impl Program {
    /// Unless it is confined, no code runs in the child, so the standard library uses `posix_spawn`.
    fn launch(launch: &Launch) -> io::Result<Self> {
        if has_passed(launch.deadline) {
            return Err(Errno::ETIME.into());
        }
        let (program, arguments) =
            launch.command.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        let ((stdout, to_stdout), (stderr, to_stderr)) =
            (Stream::new(STDOUT_END, launch.stdout.clone())?, Stream::new(STDERR_END, None)?);
        let mut command = Command::new(program);
        launch.withheld.iter().fold(&mut command, Command::env_remove);
        command.args(arguments).envs(launch.env.iter().cloned()).process_group(0);
        command.stdin(Stdio::null()).stdout(to_stdout).stderr(to_stderr);
        std::env::set_current_dir(&launch.folder)?;
        shrug_off(Signal::SIGTERM, launch.ignore_term)?;

        launch.confinement.iter().for_each(|it| confine(&mut command, it.clone()));
        let main = Pid::from_raw(spawn(&mut command)?.id().cast_signed());
        let (launched, cpu_before) = (Instant::now(), children_cpu());
        Ok(Self {
            main,
            exit: None,
            killing: false,
            was_asked: false,
            deadline: launch.deadline,
            launched,
            cpu_before,
            peak_memory: Size(0),
            stdout,
            stderr,
        })
    }

    fn ask(&mut self, signal: StopSignal, target: SignalTarget) {
        self.was_asked = true;
        let signal = match signal {
            StopSignal::Term => Signal::SIGTERM,
            StopSignal::Int => Signal::SIGINT,
            StopSignal::Hup => Signal::SIGHUP,
            StopSignal::Quit => Signal::SIGQUIT,
            StopSignal::Usr1 => Signal::SIGUSR1,
            StopSignal::Usr2 => Signal::SIGUSR2,
            StopSignal::Xcpu => Signal::SIGXCPU,
        };
        tree::signal(Signal::SIGCONT);
        match target {
            SignalTarget::All => tree::signal(signal),
            SignalTarget::Main if self.exit.is_none() => drop(kill(self.main, signal)),
            SignalTarget::Main => {}
        }
    }

    /// Collects the processes that have exited, and says whether none is left.
    fn reap(&mut self) -> bool {
        loop {
            let (pid, exit) = match reap_one(&mut self.peak_memory) {
                Ok(WaitStatus::Exited(pid, code)) => (pid, Exit::Code(code)),
                Ok(WaitStatus::Signaled(pid, signal, _)) => (pid, Exit::Signal(signal as i32)),
                Ok(_) => return false,
                Err(Errno::ECHILD) => return true,
                // Reaped, but killed by a real-time signal, which has no name here.
                Err(_) => continue,
            };
            if pid == self.main {
                self.exit.get_or_insert(exit);
            }
        }
    }

    fn termination(self) -> Termination {
        let ((stdout, failure), (stderr, _)) = (self.stdout.finish(), self.stderr.finish());
        Termination {
            exit: self.exit.unwrap_or(Exit::Signal(0)),
            killed: self.killing,
            was_asked: self.was_asked,
            time: self.launched.elapsed().into(),
            cpu: children_cpu().saturating_sub(self.cpu_before).into(),
            peak_memory: self.peak_memory,
            unrecorded: failure.map(|error| error.to_string()),
            streams: Streams { stdout, stderr },
        }
    }
}

#[expect(unsafe_code, reason = "the child must confine itself before it runs the program")]
fn confine(command: &mut Command, confinement: Confinement) {
    // SAFETY: a keeper has one thread, so its child finds no lock taken.
    unsafe { command.pre_exec(move || confinement.enter()) };
}

/// A keeper being started may briefly hold the freshly copied program open for writing.
fn spawn(command: &mut Command) -> io::Result<Child> {
    for _ in 0..100 {
        match command.spawn() {
            Err(error) if error.kind() == io::ErrorKind::ExecutableFileBusy => {}
            outcome => return outcome,
        }
        sleep(Duration::from_millis(10));
    }
    command.spawn()
}

/// Does not wait. Raises `peak` to that of the process, and of those that it has reaped.
#[expect(unsafe_code, reason = "only `wait4` gives one child's peak, and it has no safe form")]
fn reap_one(peak: &mut Size) -> nix::Result<WaitStatus> {
    // SAFETY: `rusage` is plain numbers, and both pointers are to this function's own values.
    let (pid, status, usage) = unsafe {
        let (mut status, mut usage) = (0, std::mem::zeroed::<libc::rusage>());
        (libc::wait4(-1, &raw mut status, libc::WNOHANG, &raw mut usage), status, usage)
    };
    *peak = Size(usage.ru_maxrss.unsigned_abs() << 10).max(*peak);
    match Errno::result(pid)? {
        0 => Ok(WaitStatus::StillAlive),
        pid => WaitStatus::from_raw(Pid::from_raw(pid), status),
    }
}

fn children_cpu() -> Duration {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN);
    let micros =
        usage.map_or(0, |usage| (usage.user_time() + usage.system_time()).num_microseconds());
    Duration::from_micros(micros.cast_unsigned())
}
