//! `scavenger capture`: the batch system's raw output, for a bug report.

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use gleaner_adapters::Settings;
use gleaner_adapters::command::Reply;

use crate::adapter_settings;
use crate::config::Config;
use crate::state::StateFolder;

/// Runs a poll and some more commands, none of which changes anything. Gives how many answered.
pub async fn capture(config: &Config, to: impl Write) -> io::Result<usize> {
    let commands = config.commands().recorded();
    let settings = adapter_settings(config, &StateFolder::at(&config.state_dir));
    let poll =
        config.scheduler.open(Settings { commands: commands.clone(), ..settings }).poll().await;
    let outcome = poll.map_or_else(|error| error.to_string(), |_| "it worked".to_owned());
    let (version, system) = (env!("CARGO_PKG_VERSION"), config.scheduler.name());
    let mut index = format!("Gleaner {version} on {system}; the poll: {outcome}\n");
    for line in config.scheduler.diagnostics() {
        if let Err(error) = commands.call(line).reply().await {
            index += &format!("{line}: {error}\n");
        }
    }

    let mut archive = tar::Builder::new(GzEncoder::new(to, Compression::default()));
    let mut add = |name: &str, bytes: &[u8]| {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        header.set_mode(0o600);
        archive.append_data(&mut header, format!("gleaner-capture/{name}"), bytes)
    };
    let replies = commands.replies();
    for (number, Reply { program, args, status, stdout, stderr }) in (1..).zip(&replies) {
        let status = status.map_or("killed".to_owned(), |status| status.to_string());
        index += &format!("{number:02}\t{status}\t{program} {}\n", args.join(" "));
        add(&format!("{number:02}-{program}.out"), stdout)?;
        add(&format!("{number:02}-{program}.err"), stderr)?;
    }
    add("index.txt", index.as_bytes())?;
    archive.into_inner()?.finish()?.flush()?;
    Ok(replies.len())
}
