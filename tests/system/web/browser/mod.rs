//! A researcher with nothing but a real Chromium.

mod demo;
mod forms;
mod results;
mod truth;

use std::fs::File;
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use fantoccini::elements::Element;
use fantoccini::key::Key;
use fantoccini::{Client, ClientBuilder, Locator};
use hyper_util::client::legacy::connect::HttpConnector;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::support::{Grid, Home, PATIENCE, Process, Run, free_ports, wait_until};

const PASSWORD: &str = "correct horse";

struct Browser {
    client: Client,
    driver: Process,
    url: String,
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = killpg(Pid::from_raw(self.driver.id().cast_signed()), Signal::SIGKILL);
    }
}

impl Browser {
    async fn start(grid: &Grid, options: Value) -> Self {
        Self::at(grid.url(), grid, options).await
    }

    /// Logged in, and at a page.
    async fn of_the_admin(grid: &Grid, path: &str) -> Self {
        give_password(grid, "admin");
        let browser = Self::start(grid, json!({})).await;
        browser.log_in(path, "admin").await;
        browser
    }

    async fn at(url: String, grid: &Home, mut options: Value) -> Self {
        let (port, mut driver) = (free_ports(1), Command::new("chromedriver"));
        driver.arg(format!("--port={port}")).env("HOME", grid.root()).env("TMPDIR", grid.root());
        let driver = driver
            .process_group(0)
            .stdout(grid.log("chromium"))
            .stderr(grid.log("chromium"))
            .start();
        wait_until("chromedriver", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        options["args"] = json!([
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--disable-dev-shm-usage",
            "--no-proxy-server",
            "--window-size=1200,900",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ]);
        options["prefs"] = json!({ "download.default_directory": grid.path("downloads") });
        let mut builder = ClientBuilder::new(HttpConnector::new());
        builder.capabilities([("goog:chromeOptions".to_owned(), options)].into_iter().collect());
        Self {
            client: builder.connect(&format!("http://127.0.0.1:{port}")).await.unwrap(),
            driver,
            url,
        }
    }

    async fn open(&self, path: &str) {
        self.client.goto(&format!("{}{path}", self.url)).await.unwrap();
    }

    /// Waits for it.
    async fn find(&self, xpath: &str) -> Element {
        let found = self
            .client
            .wait()
            .at_most(PATIENCE)
            .every(Duration::from_millis(100))
            .for_element(Locator::XPath(xpath))
            .await;
        match found {
            Ok(element) => element,
            Err(_) => panic!("no {xpath} in {}", self.client.source().await.unwrap()),
        }
    }

    async fn press(&self, xpath: &str) {
        self.find(xpath).await.click().await.unwrap();
    }

    async fn click(&self, text: &str) {
        self.press(&format!(
            "(//main//*[self::a or self::button][not(@disabled)][normalize-space()='{text}'])[1]"
        ))
        .await;
    }

    async fn choose(&self, id: &str, option: &str) {
        self.press(&format!("//select[@id='{id}']/option[.='{option}']")).await;
    }

    /// Waits for it.
    async fn sees(&self, text: &str) {
        self.find(&format!("//body[contains(normalize-space(), \"{text}\")]")).await;
    }

    async fn texts(&self, selector: &str) -> Value {
        self.run(&format!(
            "return [...document.querySelectorAll('{selector}')].map(it => it.textContent.trim())"
        ))
        .await
    }

    async fn fill(&self, label: &str, text: &str) {
        let field = self.find(&format!("//*[@id=//label[.='{label}']/@for]")).await;
        field.clear().await.unwrap();
        field.send_keys(text).await.unwrap();
    }

    async fn run(&self, script: &str) -> Value {
        self.client.execute(script, Vec::new()).await.unwrap()
    }

    /// By keyboard alone.
    async fn log_in(&self, path: &str, name: &str) {
        self.open(path).await;
        self.type_login(name).await;
        self.find("//button[.='Log out']").await;
    }

    async fn type_login(&self, name: &str) {
        let [tab, enter] = [Key::Tab, Key::Enter].map(char::from);
        self.find("//form[@id='login']").await;
        self.fill("Name", &format!("{name}{tab}{PASSWORD}{enter}")).await;
    }
}

fn give_password(grid: &Grid, name: &str) {
    grid.gleaner(&format!("user password {name}"))
        .stdin(File::open(grid.write("password", PASSWORD)).unwrap())
        .text();
}

#[tokio::test]
#[ignore = "needs Chromium: use tests/run"]
async fn a_researcher_submits_watches_reads_a_failure_and_downloads() {
    let grid = Grid::new();
    grid.gleaner("user add ada").text();
    give_password(&grid, "ada");
    let (_worker, browser) = (grid.worker(2), Browser::start(&grid, json!({})).await);
    let script = "#!/bin/bash\nuntil [ -e $TEST/go$1 ]; do sleep 0.1; done\n\
                  [ $1 = 3 ] && [ ! -e $TEST/mended ] && { echo '<script>window.ran = 1</script> diverged' >&2; exit 4; }\n\
                  echo \"{\\\"square\\\": $(($1 * $1))}\"";
    browser.log_in("/submit/units", "ada").await;
    browser.fill("Command", "./square {index}").await;
    browser.fill("Files", grid.write("square", script).to_str().unwrap()).await;
    browser.fill("Range", "3-1").await;
    browser.click("Preview").await;
    browser
        .find("//*[@id='range'][@aria-invalid]/following-sibling::*[contains(., 'runs backwards')]")
        .await;
    // The file is still chosen.
    browser.fill("Range", "1-3").await;
    browser.click("Preview").await;
    browser.click("Start the job").await;

    browser.find("//*[@id='done'][.='0']").await;
    browser.run("window.unreloaded = true").await;
    browser.fill("Unit", "3").await;
    for unit in 1..=2 {
        grid.write(&format!("go{unit}"), "");
        browser.find(&format!("//*[@id='done'][.='{unit}']")).await;
    }
    grid.write("go3", "");
    let failure = browser.find("//*[@id='failures']//details").await.text().await.unwrap();
    assert!(
        failure.contains("exit code 4")
            && failure.contains("<script>window.ran = 1</script> diverged"),
        "{failure}"
    );
    let state = "return [window.unreloaded, window.ran, document.activeElement.value]";
    assert_eq!(browser.run(state).await, json!([true, null, "3"]));

    browser.click("Show").await;
    browser.find("//*[@id='attempt-3']//pre[contains(., 'diverged')]").await;
    browser.click("job 1, square").await;
    grid.write("mended", "");
    browser.click("Retry").await;
    browser.find("//h1/*[.='done']").await;
    browser.click("Download CSV").await;
    wait_until("the download", || grid.read("downloads/job-1-results.csv").ends_with(",9\n"));
    assert_eq!(grid.read("downloads/job-1-results.csv"), grid.gleaner("results 1").text());
}

#[tokio::test]
#[ignore = "needs Chromium: use tests/run"]
async fn every_page_fits_a_phone_and_says_when_the_server_has_gone() {
    let mut grid = Grid::new();
    give_password(&grid, "admin");
    grid.gleaner("cluster add alpha").text();
    grid.submit("1-100000000", "true", &format!("name = '{}'", "long".repeat(40)));
    let phone = json!({ "mobileEmulation": { "deviceMetrics": { "width": 360, "height": 740 } } });
    let browser = Browser::start(&grid, phone).await;
    browser.log_in("/", "admin").await;
    let pages = "/jobs /jobs/1 /jobs/1/units/5 /clusters/alpha /submit/units /submit/file /submit/mpi /report \
                 /admin/users /admin/users/admin /admin/projects /admin/clusters /admin/events /tokens /account /";
    let look = "return [document.documentElement.scrollWidth, \
                [...document.querySelectorAll('input:not([type=hidden]), select, textarea')].every(it => it.labels.length), \
                [...document.querySelectorAll('.stack')].every(it => it.scrollWidth <= it.parentNode.clientWidth), \
                performance.getEntriesByType('resource').every(it => it.name.startsWith(origin))]";
    for path in pages.split(' ') {
        browser.open(path).await;
        assert_eq!(browser.run(look).await, json!([360, true, true, true]), "{path}");
    }
    grid.kill_server();
    browser.find("//*[@id='trouble'][not(@hidden)]").await;
    grid.start_server();
    browser.find("//*[@id='trouble'][@hidden]").await;
}
