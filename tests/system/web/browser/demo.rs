//! The demo, on a terminal.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::json;

use super::Browser;
use crate::support::{Home, wait_until};
use crate::web::found_in;

#[tokio::test]
#[ignore = "needs Chromium: use tests/run"]
async fn the_demo_stays_up_with_its_plots_until_enter() {
    let (home, (reader, mut keyboard)) = (Home::new(), std::io::pipe().unwrap());
    let mut terminal = Command::new("script");
    terminal
        .args(["-qefc", concat!(env!("CARGO_BIN_EXE_gleaner"), " demo")])
        .arg(home.path("screen"));
    let mut demo =
        terminal.env("TMPDIR", home.root()).stdin(reader).stdout(Stdio::null()).spawn().unwrap();
    wait_until("its end", || home.read("screen").contains("Press Enter"));
    let link = found_in(&home.read("screen"), r"plots are at (\S+)");
    let browser = Browser::at(link, &home, json!({})).await;
    browser.open("").await;
    browser.find("//h1/*[.='done']").await;
    browser.find("//figcaption[.='mean squares over a and b']").await;
    keyboard.write_all(b"\n").unwrap();
    assert!(demo.wait().unwrap().success());
}
