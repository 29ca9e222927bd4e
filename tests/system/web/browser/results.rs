//! Finding the answer: the table, the plots and a unit's files.

use serde_json::json;

use super::Browser;
use crate::support::{Grid, Home, Run, wait_until};

const NASTY: &str = "</title></option><img src=x onerror=ran=1>\"'";
/// One red pixel, for `printf`.
const PNG: &str = r"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\x01\0\0\0\x01\x08\x02\0\0\0\x90wS\xde\0\0\0\x0cIDATx\x9cc\xf8\xcf\xc0\0\0\x03\x01\x01\0\xc9\xfe\x92\xef\0\0\0\0IEND\xaeB`\x82";
const IS_HARMLESS: &str = "return !window.ran && !document.querySelector('img[src=x]')";

/// 24 units. The least energy is that of unit 14, and unit 23 fails.
fn write_sweep(home: &Home) {
    let label = serde_json::to_string(NASTY).unwrap();
    home.write("label", format!("{label}: {label}, \"note\": \"=é\""));
    home.write(
        "model",
        "#!/bin/bash\n(($1 == 6 && $2 == 4)) && { echo why >dump; exit 1; }\n\
         echo \"{\\\"energy\\\": $((($1 - 4) ** 2 * 10 + ($2 - 3) ** 2 - 40)), $(cat label)}\"",
    );
    let split = "split.grid = { a = '1-6', b = '1-4' }";
    let rest =
        "command = ['./model', '{a}', '{b}']\nfiles = ['label']\noutputs = ['d*']\nretries = 0";
    home.write("job.toml", format!("name = {label}\n{rest}\n{split}"));
}

async fn sweep() -> (Grid, Browser) {
    let grid = Grid::new();
    write_sweep(&grid);
    let _worker = grid.worker(2);
    grid.gleaner("submit job.toml").text();
    grid.finish(1);
    let browser = Browser::of_the_admin(&grid, "/jobs/1").await;
    (grid, browser)
}

impl Browser {
    async fn first_row_is(&self, unit: u32) {
        self.find(&format!("//*[@id='results']//tbody/tr[1]/td[1][normalize-space()='{unit}']"))
            .await;
    }

    async fn press_mark(&self, plot: &str, title: &str) {
        self.press(&format!("//figure[contains(@class, '{plot}')]//*[name()='title'][starts-with(., '{title}')]/../*[2]")).await;
    }
}

#[tokio::test]
#[ignore = "needs Chromium: use tests/run"]
async fn the_table_is_sorted_filtered_and_downloaded_as_by_the_command() {
    let (grid, browser) = sweep().await;
    browser.click("energy").await;
    browser.first_row_is(14).await;
    browser.click("Next →").await;
    browser.sees("Rows 16 to 24 of 24").await;
    browser.fill("Where", "enrgy < -30").await;
    browser.click("Filter").await;
    browser.sees("did you mean `energy`").await;
    browser.fill("Where", "energy < -30").await;
    browser.click("Filter").await;
    browser.sees("Rows 1 to 4 of 4, picked from 24").await;
    browser.click("energy").await;
    browser.first_row_is(12).await;
    let address = browser.client.current_url().await.unwrap();
    assert_eq!(address.query(), Some("where=energy+%3C+-30&sort=energy&reverse=true"));

    let table = grid.gleaner("results 1 --sort energy --reverse --where energy<-30").text();
    assert!(table.contains("'=é"));
    for (label, name, mark) in
        [("Download CSV", "results", ""), ("For Excel", "results-excel", "\u{feff}")]
    {
        browser.click(label).await;
        wait_until(label, || {
            grid.read(&format!("downloads/job-1-{name}.csv")) == format!("{mark}{table}")
        });
    }
    browser.click("Their files").await;
    let archive = || std::fs::read(grid.path("downloads/job-1-files.tar")).unwrap_or_default();
    wait_until("the failed unit's files", || archive().starts_with(b"job-1/failed/23/dump"));
    browser.click("Their rows").await;
    browser.first_row_is(23).await;
}

#[tokio::test]
#[ignore = "needs Chromium: use tests/run"]
async fn plots_lead_to_units_and_their_labels_stay_text() {
    let (_grid, browser) = sweep().await;
    browser.find("//figure").await;
    let titles =
        ["energy against a", "energy over a and b", "units by energy", "units by wall_seconds"];
    assert_eq!(browser.texts("figcaption").await, json!(titles));
    for (plot, title) in [("heat", "unit 14: a 4, b 3, energy -40"), ("scatter", "unit 0:")] {
        browser.press_mark(plot, title).await;
        browser
            .find(&format!("//h1[starts-with(., 'Unit {}')]", &title[5..title.find(':').unwrap()]))
            .await;
        browser.client.back().await.unwrap();
    }
    browser.press_mark("histogram", "3 units: energy -40 to -39").await;
    browser.sees("Rows 1 to 3 of 3").await;

    browser.press("//select[@id='x']/option[contains(., 'onerror')]").await;
    browser.click("Draw").await;
    browser.find("//figcaption[contains(., 'onerror')]").await;
    assert_eq!(browser.texts("figcaption").await[0], format!("energy against {NASTY}"));
    assert_eq!(browser.run(IS_HARMLESS).await, true);
}

#[tokio::test]
#[ignore = "needs Chromium: use tests/run"]
async fn a_unit_shows_its_output_while_it_runs_and_its_files_afterwards() {
    let grid = Grid::new();
    grid.write("nasty", NASTY);
    let script = format!(
        "echo one; until [ -e $TEST/go ]; do sleep 0.1; done; echo two; until [ -e $TEST/end ]; do sleep 0.1; done\n\
         printf '{PNG}' >a.png; cp $TEST/nasty b.png"
    );
    grid.submit("1", &script, "outputs = ['*.png']");
    let (_worker, browser) =
        (grid.worker(1), Browser::of_the_admin(&grid, "/jobs/1/units/1").await);
    for (text, gate) in [("one", "go"), ("two", "end")] {
        browser
            .find(&format!("//details[contains(., 'Running')]//pre[contains(., '{text}')]"))
            .await;
        grid.write(gate, "");
    }
    browser.press("//li[contains(., 'a.png')]/a[.='View']").await;
    browser.find("//*[@id='content']/img").await;
    let width = "const it = document.querySelector('#content img'); return it.decode().then(() => it.naturalWidth)";
    assert_eq!(browser.run(width).await, 1);
    browser.client.back().await.unwrap();
    browser.press("//li[contains(., 'b.png')]/a[.='View']").await;
    browser.find("//*[@id='content']/pre").await;
    assert_eq!(
        (browser.texts("pre").await, browser.run(IS_HARMLESS).await),
        (json!([NASTY]), json!(true))
    );
}

#[tokio::test]
#[ignore = "needs Chromium: use tests/run"]
async fn a_run_leaves_one_page_that_needs_no_server() {
    let home = Home::new();
    write_sweep(&home);
    assert_eq!(home.gleaner("run job.toml --html").ran().code, Some(1));
    assert_eq!(
        home.gleaner("results results --format html").text(),
        home.read("results/results.html")
    );
    let browser = Browser::at(format!("file://{}", home.root().display()), &home, json!({})).await;
    browser.open("/results/results.html").await;
    browser.click("energy").await;
    browser.first_row_is(14).await;
    browser.press_mark("heat", "unit 5:").await;
    assert_eq!(
        browser.texts("tr:target td").await.as_array().unwrap()[..3],
        [json!("5"), json!("2"), json!("2")]
    );
    assert_eq!(browser.run(IS_HARMLESS).await, true);
    assert_eq!(browser.run("return performance.getEntriesByType('resource').length").await, 0);

    // It never shows other results than the table beside it.
    home.write("model", home.read("model").replace("exit 1", "true"));
    home.gleaner("run job.toml --update --keep-done").text();
    assert!(home.read("results/results.html").contains("24 done"));
}
