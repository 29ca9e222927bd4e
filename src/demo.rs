//! `gleaner demo`.

use std::io;

use anyhow::Result;
use gleaner_local::demo::{self, PUBLISHED_COUNT, Summary};
use tokio::sync::oneshot;

use crate::Outcome;
use crate::progress::Terminal;
use crate::terminal::{self, Printer, say};

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Print only the outcome, with no link to the page, and end with the job
    #[arg(long)]
    headless: bool,
}

fn in_words(
    Summary { answer, units, yields, resumes, harvest_pct, held_max_s }: &Summary,
) -> String {
    format!(
        "answer     {answer} (published: {PUBLISHED_COUNT})\n\
         units      {units}, with {resumes} starts from a checkpoint\n\
         yields     {yields}; no owner was held for more than {held_max_s} s\n\
         harvest    {harvest_pct}% of the idle time became kept work"
    )
}

/// On a thread that nothing waits for, since Ctrl-C does not end a read.
async fn enter() {
    let (pressed, press) = oneshot::channel();
    std::thread::spawn(|| pressed.send(io::stdin().read_line(&mut String::new())));
    let _ = press.await;
}

pub async fn run(&Arguments { headless }: &Arguments, printer: Printer) -> Result<Outcome> {
    let conclude = async |summary: &Summary, link: &str| {
        printer.result(summary, in_words(summary))?;
        if !headless && terminal::is_interactive() {
            say!("\nIts results and plots are at {link}\nPress Enter to end the demo.");
            enter().await;
        }
        Ok(())
    };
    let summary = demo::run(headless, &Terminal, conclude, terminal::interruption()?).await?;
    let is_right = summary.is_some_and(|summary| summary.answer == PUBLISHED_COUNT);
    Ok(if is_right { Outcome::Success } else { Outcome::WorkFailed })
}
