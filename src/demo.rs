//! `gleaner demo`.

use anyhow::Result;
use gleaner_local::demo::{self, PUBLISHED_COUNT, Summary};

use crate::Outcome;
use crate::progress::Terminal;
use crate::terminal::{self, Printer};

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Print only the outcome, with no link to the page and no running commentary
    #[arg(long)]
    headless: bool,
}

pub async fn run(arguments: &Arguments, printer: Printer) -> Result<Outcome> {
    let summary = demo::run(arguments.headless, &Terminal, terminal::interruption()?).await?;
    let Some(summary) = summary else { return Ok(Outcome::WorkFailed) };
    let Summary { answer, units, yields, resumes, harvest_pct, held_max_s } = summary;
    let text = format!(
        "answer     {answer} (published: {PUBLISHED_COUNT})\n\
         units      {units}, with {resumes} starts from a checkpoint\n\
         yields     {yields}; no owner was held for more than {held_max_s} s\n\
         harvest    {harvest_pct}% of the idle time became kept work"
    );
    printer.result(&summary, text)?;
    Ok(if answer == PUBLISHED_COUNT { Outcome::Success } else { Outcome::WorkFailed })
}
