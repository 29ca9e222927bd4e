//! The files that the stock client reads, and the one that says how it is doing.

use super::{elements, number};
use crate::boinc::folder::{ClientConfig, Project, Proxy, Tasks};

/// Without `--allow_multiple_clients` a project may take a new folder for an old host with the
/// same name, and write off that host's tasks. With no control socket, nobody else can steer it.
pub const OPTIONS: [&str; 5] = [
    "--no_info_fetch",
    "--no_gpus",
    "--skip_cpu_benchmarks",
    "--allow_multiple_clients",
    "--no_gui_rpc",
];
pub const ACCOUNT_PREFIX: &str = "account_";
/// The state of a task that has its files and has not ended.
const READY: f64 = 2.0;

fn proxy(Proxy { is_socks, host, port, user, password }: &Proxy) -> String {
    let (switch, names) = match is_socks {
        false => (
            "use_http_proxy",
            ["http_server_name", "http_server_port", "http_user_name", "http_user_passwd"],
        ),
        true => (
            "use_socks_proxy",
            ["socks_server_name", "socks_server_port", "socks5_user_name", "socks5_user_passwd"],
        ),
    };
    let pairs = elements(&[
        (switch, &1),
        ("use_http_auth", &u8::from(!is_socks && !user.is_empty())),
        ("socks5_remote_dns", &1),
        (names[0], host),
        (names[1], port),
        (names[2], user),
        (names[3], password),
    ]);
    format!("<proxy_info>\n{pairs}</proxy_info>\n")
}

/// The client ignores its affinity mask, so it is told its cores.
pub fn configuration(client_config: &ClientConfig, cores: u32) -> String {
    let options = elements(&[
        ("no_info_fetch", &1),
        ("dont_contact_ref_site", &1),
        ("report_results_immediately", &1),
        ("ncpus", &cores),
    ]);
    let proxy = client_config.proxy.as_ref().map(proxy).unwrap_or_default();
    format!("<cc_config>\n<options>\n{options}{proxy}</options>\n</cc_config>\n")
}

/// It keeps no tasks in store, since the folder may not be used again for days.
pub fn preferences(client_config: &ClientConfig) -> String {
    let preferences = elements(&[
        ("run_on_batteries", &1),
        ("run_if_user_active", &1),
        ("suspend_cpu_usage", &0),
        ("max_ncpus_pct", &100),
        ("cpu_usage_limit", &100),
        ("ram_max_used_busy_pct", &90),
        ("work_buf_min_days", &0),
        ("work_buf_additional_days", &0),
        ("disk_interval", &client_config.checkpoint_every.duration().as_secs().max(1)),
    ]);
    format!("<global_preferences>\n{preferences}</global_preferences>\n")
}

/// The name and text of the file that attaches it to a project, with no key on a command line.
pub fn account(Project { url, key }: &Project) -> (String, String) {
    let place = url.split_once("://").map_or(url.as_str(), |(_, place)| place);
    let name = place.replace(|c: char| !c.is_ascii_alphanumeric() && !".-_".contains(c), "_");
    let fields = elements(&[("master_url", url), ("authenticator", &key.expose())]);
    let name = format!("{ACCOUNT_PREFIX}{}.xml", name.strip_suffix('_').unwrap_or(&name));
    (name, format!("<account>\n{fields}</account>\n"))
}

/// From `client_state.xml`.
pub fn tasks(state: &str) -> Tasks {
    let all = || state.split("\n<result>\n").skip(1);
    Tasks {
        held: all().count() as u32,
        ready: all().filter(|task| number(task, "state") == Some(READY)).count() as u32,
        first_deadline: all().filter_map(|it| Some(number(it, "report_deadline")? as i64)).min(),
    }
}

#[cfg(test)]
mod tests {
    use gleaner_protocol::Token;

    use super::*;

    #[test]
    fn an_account_file_has_the_name_that_the_client_expects() {
        let project =
            Project { url: "https://a.org:81/b/".into(), key: Token::new("1<2").unwrap() };
        let (name, text) = account(&project);
        assert_eq!(name, "account_a.org_81_b.xml");
        assert!(text.contains("<authenticator>1&lt;2</authenticator>"), "{text}");
    }

    #[test]
    fn a_task_that_only_waits_for_the_network_is_not_ready() {
        let task = |(state, deadline)| {
            format!(
                "\n<result>\n<state>{state}</state>\n<report_deadline>{deadline}.0</report_deadline>\n</result>"
            )
        };
        let state = [(1, 30), (2, 20), (4, 10)].map(task).concat();
        assert_eq!(tasks(&state), Tasks { held: 3, ready: 1, first_deadline: Some(10) });
    }
}
