//! The example as a program of its own: `cargo build --release --example latin-squares`.

use clap::Parser;

fn main() -> std::process::ExitCode {
    latin_squares::main(&latin_squares::Arguments::parse())
}
