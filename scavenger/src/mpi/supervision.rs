//! The parts of the wrapper that watch a program: its output, its signals, its pulse and its end.
//! Its variables have a prefix, since the job's own are in the same shell.

use std::path::Path;

use gleaner_workunits::mpi::{Request, SchedulerFamily};
use gleaner_workunits::{Invalid, Span};

use crate::placeholder::{quote, text_of};

/// How long a hung program has between TERM and the end of the job.
const LAST_WORDS: u32 = 10;

/// One batch job may start again, as after a preemption. A second one of that name may not.
const ONE_JOB: &str = r#"gleaner_id=$gleaner_records/started/${SLURM_JOB_ID:-${PBS_JOBID:-none}}
mkdir "$gleaner_records/started" 2>/dev/null || [[ -e $gleaner_id ]] || exit 1
: >"$gleaner_id"
rm -f "$gleaner_records"/status.*
"#;

/// The script writes straight to the files that it names, if the scavenger can have a link to them.
/// Otherwise they get a copy at the end.
const NAMED_OUTPUT: &str = r#"exec 3>&1 4>&2
link() { [[ /dev/fd/$1 -ef $2 ]] || ln -L "/proc/$$/fd/$1" "$2" 2>/dev/null; }
copy() { [[ /dev/fd/$1 -ef $2 || ! -e $2 ]] || cat "$2" >&"$1"; }
link 3 "$gleaner_stdout" || exec >>"$gleaner_stdout"
[[ /dev/fd/4 -ef $gleaner_stdout ]] || link 4 "$gleaner_stderr" || exec 2>>"$gleaner_stderr"
trap 'copy 3 "$gleaner_stdout"; copy 4 "$gleaner_stderr"; rm -rf "$gleaner_scratch"' EXIT
"#;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Supervision<'a> {
    /// Nobody watches it, so it restarts its program itself.
    Itself { restarts: u32 },
    /// It leaves its output and how it ended in this folder, for the scavenger.
    Scavenger(&'a Path),
}

impl Supervision<'_> {
    pub fn beginning(self, family: SchedulerFamily, request: &Request) -> Result<String, Invalid> {
        let mut text = "fail() { report 1; exit 1; }\ngleaner_scratch=\ntrap 'rm -rf \"$gleaner_scratch\"' EXIT\n".to_owned();
        let Self::Scavenger(records) = self else { return Ok(text + "report() { :; }\n") };
        text += &format!("gleaner_records={}\n", quote(text_of(records)?)?);
        // Appends from several nodes to one file can overwrite each other on NFS.
        let (start, part) = match family.runs_once() {
            true => (ONE_JOB, "0"),
            false => ("mkdir -p \"$gleaner_records/started\" || exit 1\n", "$HOSTNAME"),
        };
        let output = match request.output_files.is_empty() {
            true => "exec >>\"$gleaner_stdout\" 2>>\"$gleaner_stderr\"\n",
            false => NAMED_OUTPUT,
        };
        Ok(format!(
            "{text}{start}gleaner_stdout=$gleaner_records/stdout.{part} gleaner_stderr=$gleaner_records/stderr.{part}\n{output}\
             report() {{ echo \"$1 $SECONDS\" >>\"$gleaner_records/status.{part}\"; }}\n"
        ))
    }

    pub fn ending(self, request: &Request, pulse: Option<Span>) -> String {
        let restarts = if let Self::Itself { restarts } = self { restarts } else { 0 };
        let warning = request.signal.as_deref().map(|signal| self.warning(signal));
        let warning = warning.unwrap_or_default();
        format!(
            r#"# A program that is stopped has not finished, whatever its exit code.
stop() {{ gleaner_woken=yes gleaner_stopped=yes; report stopped; }}
pass() {{ gleaner_woken=yes; kill "-$1" "$gleaner_program" 2>/dev/null; }}
trap stop TERM INT HUP XCPU
trap 'pass USR1' USR1
trap 'pass USR2' USR2
{warning}gleaner_stopped=
for ((gleaner_restarts = {restarts}; ; gleaner_restarts--)); do
    launch "$@" <&0 3>&- 4>&- &
    gleaner_program=$!
{}    while gleaner_woken=; wait "$gleaner_program"; gleaner_status=$?; [[ $gleaner_woken ]]; do :; done
    sleep 2
    [[ $gleaner_stopped ]] && exit 143
    ((gleaner_status != 0 && gleaner_restarts > 0)) || break
    echo "gleaner: exit code $gleaner_status, so it starts again" >&2
done
report "$gleaner_status"
exit "$gleaner_status"
"#,
            pulse.map(|pulse| self.pulse(pulse)).unwrap_or_default()
        )
    }

    /// Passes on the signal that the job asked for ahead of its time limit.
    fn warning(self, signal: &str) -> String {
        // A warning that cannot be told from a stop counts as one, where a result or a restart hangs on it.
        let is_a_stop = ["TERM", "SIGTERM", "15"].contains(&&*signal.to_uppercase())
            && self != Self::Itself { restarts: 0 };
        format!("trap '{}pass {signal}' {signal}\n", if is_a_stop { "stop; " } else { "" })
    }

    /// Looks at the files' sizes and times only for a change, so no clocks are compared.
    fn pulse(self, pulse: Span) -> String {
        let (seconds, every) =
            (pulse.duration().as_secs(), (pulse.duration().as_secs() / 4).clamp(1, 60));
        let records = if let Self::Scavenger(_) = self { " \"$gleaner_records\"" } else { "" };
        format!(
            r#"    gleaner_since=$SECONDS gleaner_looked=$SECONDS
    while sleep 1; kill -0 "$gleaner_program" 2>/dev/null; do
        ((SECONDS - gleaner_looked >= {every})) || continue
        gleaner_now=$({{ stat -Lc %s /proc/$$/fd/[12]; find .{records} -maxdepth 4 -printf '%s %T@\n'; }} 2>/dev/null | cksum)
        gleaner_looked=$SECONDS
        [[ $gleaner_now == "$gleaner_seen" ]] || gleaner_seen=$gleaner_now gleaner_since=$SECONDS
        if ((SECONDS - gleaner_since >= {seconds})); then
            echo 'gleaner: it has written nothing for {pulse}, and is ended as hung' >&2
            report hung
            family() {{ echo "$1"; for child in $(pgrep -P "$1"); do family "$child"; done; }}
            gleaner_family=$(family "$gleaner_program")
            kill $gleaner_family
            for _ in {{1..{LAST_WORDS}}}; do kill -0 "$gleaner_program" 2>/dev/null && sleep 1; done
            kill -KILL $gleaner_family 2>/dev/null
            exit 124
        fi
    done
"#
        )
    }
}
