//! Reads `pult t`, `mps` and `mqinfo`.

use std::time::Duration;

use crate::Error;

/// What `pult t` says.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Pult {
    pub user: String,
    pub is_open: bool,
    pub node_cores: u32,
    /// In service.
    pub nodes: u32,
    pub free_nodes: u32,
    pub locked_nodes: u32,
    /// Of all users.
    pub waiting_jobs: u32,
    /// The account's own.
    pub running: Vec<OwnJob>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct OwnJob {
    pub id: String,
    pub cores: u32,
    pub time_left: Duration,
}

/// A job in `mqinfo`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Row {
    pub id: String,
    pub user: String,
    pub cores: u32,
    pub limit: Duration,
    /// Of a running job.
    pub time_left: Option<Duration>,
    pub is_deferred: bool,
}

const FREE: &str = "Свободно:";
/// More than any cluster has.
const MAX_NODES: u32 = 1 << 20;

fn minutes(count: u32) -> Duration {
    Duration::from_secs(60 * u64::from(count))
}

/// The encoding is the one in which a word that is always there appears.
fn decode(output: &[u8]) -> Option<String> {
    let output = strip_ansi(output);
    let encodings = [encoding_rs::UTF_8, encoding_rs::WINDOWS_1251, encoding_rs::KOI8_R];
    let texts = encodings.into_iter().map(|encoding| encoding.decode(&output).0.into_owned());
    texts.into_iter().find(|text| text.contains(FREE))
}

/// Works on bytes, since the encoding is not yet known.
fn strip_ansi(output: &[u8]) -> Vec<u8> {
    let mut pieces = output.split(|&byte| byte == 0x1b);
    let mut plain = pieces.next().unwrap_or_default().to_vec();
    for piece in pieces {
        plain.extend(piece.iter().skip_while(|byte| !byte.is_ascii_alphabetic()).skip(1));
    }
    plain
}

/// The numbers in the last line with this label. The totals come after all that a user has named.
fn numbers(text: &str, label: &str) -> Option<Vec<u32>> {
    let whole_lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    let rest = whole_lines.filter_map(|line| line.trim().strip_prefix(label)).next_back()?;
    let numbers = rest.split(|c: char| !c.is_ascii_digit()).filter(|word| !word.is_empty());
    numbers.map(|word| word.parse().ok()).collect()
}

pub fn pult(output: &[u8]) -> Result<Pult, Error> {
    decode(output).as_deref().and_then(totals).ok_or(Error::cut_off("pult"))
}

fn totals(text: &str) -> Option<Pult> {
    let pair =
        |label| <[u32; 2]>::try_from(numbers(text, label)?).ok().filter(|it| it[1] < MAX_NODES);
    let ([cores, nodes], [_, free_nodes]) = (pair("Всего:")?, pair(FREE)?);
    let own_job = |block: &str| {
        let id = block.split_whitespace().next()?.to_owned();
        let first = |label| numbers(block, label)?.first().copied();
        let (cores, left) = (first("Заказано процессоров:")?, first("Осталось до окончания:")?);
        Some(OwnJob { id, cores, time_left: minutes(left) })
    };
    let own = text.split_once("ОЧЕРЕДЬ:").map_or("", |(running, _)| running);
    let user =
        text.split_once("пользователем").and_then(|(_, rest)| rest.split_whitespace().next());
    Some(Pult {
        user: user.unwrap_or_default().to_owned(),
        is_open: text.lines().any(|line| line.trim() == "Очередь: открыта"),
        node_cores: cores.checked_div(nodes).unwrap_or(1).max(1),
        nodes,
        free_nodes: Some(free_nodes).filter(|&free| free <= nodes)?,
        locked_nodes: pair("Закрыто:").map_or(0, |[_, nodes]| nodes),
        waiting_jobs: *numbers(text, "Задач в очереди:")?.first()?,
        running: own.split("* задача:").skip(1).map(own_job).collect::<Option<_>>()?,
    })
}

/// The ids of the account's own jobs, each with whether it waits.
pub fn mps(output: &[u8]) -> Result<Vec<(String, bool)>, Error> {
    let text = String::from_utf8_lossy(output);
    let row = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [ordinal, id, ref state @ ..] if ordinal.ends_with('.') => {
            Some((id.into(), state == ["queued"]))
        }
        _ => None,
    };
    let list = text.split_once("Current run task list:\n").filter(|_| text.ends_with('\n'));
    let rows = list
        .and_then(|(_, list)| list.lines().filter(|it| !it.trim().is_empty()).map(row).collect());
    rows.ok_or(Error::cut_off("mps"))
}

/// The running and the waiting jobs, or `None` for a layout that is not known.
pub fn mqinfo(output: &[u8]) -> Option<(Vec<Row>, Vec<Row>)> {
    let text = String::from_utf8_lossy(output);
    let lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    let lines: Vec<&str> = lines.skip_while(|line| !line.starts_with("--")).collect();
    let separator = lines.iter().position(|line| line.replace(' ', "") == "--queue--")?;
    let rows = |lines: &[&str]| -> Option<Vec<Row>> {
        let jobs = lines.iter().take_while(|line| !line.starts_with("Free:"));
        jobs.filter(|line| !line.starts_with("--")).map(|line| row(line)).collect()
    };
    Some((rows(&lines[..separator])?, rows(&lines[separator..])?)).filter(|_| text.ends_with('\n'))
}

/// Columns differ between versions, but the processors always come just before `limit/slice`.
fn row(line: &str) -> Option<Row> {
    let (id, rest) = line.split_once(':')?;
    let words: Vec<&str> = rest.split_whitespace().collect();
    let leading =
        |word: &str| word.split(|c: char| !c.is_ascii_digit()).next()?.parse::<u32>().ok();
    let is_times = |word: &&str| {
        word.split_once('/').is_some_and(|(a, b)| leading(a).and(leading(b)).is_some())
    };
    let times = words.iter().position(is_times).filter(|&place| place >= 2)?;
    let forecast = words.get(times + 1)?;
    Some(Row {
        id: id.trim().to_owned(),
        user: words[0].to_owned(),
        cores: leading(words[times - 1])?,
        limit: minutes(leading(words[times])?),
        time_left: forecast.parse().ok().map(minutes),
        is_deferred: forecast.starts_with('A'),
    })
}
