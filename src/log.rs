//! The log: what it holds, how its lines look, and where they go.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use gleaner_worker::placeholder::LOG_VARIABLE;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{self, FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

use crate::terminal::{say, tell};

static WARNINGS_ONLY: AtomicBool = AtomicBool::new(false);

fn filter_text() -> Option<String> {
    std::env::var(LOG_VARIABLE).ok().filter(|text| !text.is_empty())
}

/// A level alone is for Gleaner's own messages, which its libraries' would drown.
fn filter(text: &str) -> Option<Targets> {
    let is_clear = |part: &str| part.contains('=') || part.parse::<LevelFilter>().is_ok();
    let named = text.parse::<Targets>().ok().filter(|_| text.split(',').all(is_clear))?;
    let level = named.default_level().unwrap_or(LevelFilter::INFO);
    let all = Targets::new().with_default(level.min(LevelFilter::INFO));
    Some(all.with_target("gleaner", level).with_targets(named))
}

pub fn start() {
    // A mistake here must not keep a scavenger from giving nodes back.
    let filter = filter(filter_text().as_deref().unwrap_or("info")).unwrap_or_else(|| {
        say!("warning: {LOG_VARIABLE} is ignored; write it as `debug` or `gleaner_worker=debug`");
        Targets::new().with_default(Level::INFO)
    });
    let sink = || LogSink { is_shown: true };
    let quiet = || LogSink { is_shown: !WARNINGS_ONLY.load(Ordering::Relaxed) };
    let writer = sink.with_max_level(Level::WARN).or_else(quiet);
    let lines = fmt::layer().event_format(LogLine).with_writer(writer);
    tracing_subscriber::registry().with(lines).with(filter).init();
}

/// For commands in which a server's or worker's ordinary doings are noise, unless they were
/// asked for.
pub fn warnings_only() {
    WARNINGS_ONLY.store(filter_text().is_none(), Ordering::Relaxed);
}

struct LogLine;

impl<S, N> FormatEvent<S, N> for LogLine
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> std::fmt::Result {
        write!(line, "{} ", chrono::Local::now().format("%F %T"))?;
        match *event.metadata().level() {
            Level::ERROR => write!(line, "error: ")?,
            Level::WARN => write!(line, "warning: ")?,
            Level::INFO => {}
            _ => write!(line, "[{}] ", event.metadata().target())?,
        }
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}

/// The scavenger's log also keeps what the terminal is spared.
struct LogSink {
    is_shown: bool,
}

impl Write for LogSink {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.is_shown {
            tell(&String::from_utf8_lossy(line));
        }
        // A full disk is no reason to stop watching over owners.
        let _ = gleaner_scavenger::state::log::append(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
