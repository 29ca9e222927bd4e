//! Shell completions and the manual page, from the command line's own definitions.

use std::io;

use anyhow::Result;
use clap_complete::Shell;
use clap_mangen::Man;

use crate::terminal;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Print the completions for a shell
    Completions { shell: Shell },
    /// Print the manual page of all commands; read it with `gleaner manual | man -l -`
    Manual,
}

pub fn run(command: Command, mut gleaner: clap::Command) -> Result<()> {
    let mut text = Vec::new();
    match command {
        Command::Completions { shell } => {
            clap_complete::generate(shell, &mut gleaner, "gleaner", &mut text)
        }
        Command::Manual => {
            gleaner = gleaner.disable_help_subcommand(true);
            gleaner.build();
            let page = Man::new(gleaner.clone());
            page.render_title(&mut text)?;
            page.render_name_section(&mut text)?;
            page.render_synopsis_section(&mut text)?;
            page.render_options_section(&mut text)?;
            text.extend(b".SH COMMANDS\n");
            describe_each(&gleaner, &mut text)?;
        }
    }
    Ok(terminal::print(&text)?)
}

fn describe_each(parent: &clap::Command, to: &mut Vec<u8>) -> io::Result<()> {
    for command in parent.get_subcommands().filter(|command| !command.is_hide_set()) {
        if !command.has_subcommands() {
            // Every command has these two, which the page describes once.
            let hide = |argument: clap::Arg| match argument.get_id().as_str() {
                "help" | "json" => argument.hide(true),
                _ => argument,
            };
            let (page, mut text) = (Man::new(command.clone().mut_args(hide)), Vec::new());
            page.render_description_section(&mut text)?;
            page.render_options_section(&mut text)?;
            to.extend(format!(".SS \"{}\"\n", command.get_bin_name().unwrap_or_default()).bytes());
            let text = String::from_utf8_lossy(&text);
            to.extend(
                text.split_inclusive('\n')
                    .filter(|line| !line.starts_with(".SH"))
                    .flat_map(str::bytes),
            );
        }
        describe_each(command, to)?;
    }
    Ok(())
}
