//! TLS, and a reverse proxy.

use std::net::TcpStream;
use std::process::Command;

use super::{Visitor, found_in, header, http};
use crate::support::{Grid, Home, Process, Run, free_ports, wait_until};

fn write_certificate(grid: &Grid, trusted_as: &str) {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    grid.write(trusted_as, made.cert.pem());
    grid.write("key.pem", made.signing_key.serialize_pem());
    grid.write("cert.pem", made.cert.pem());
}

#[test]
fn the_server_speaks_tls_and_takes_up_a_renewed_certificate() {
    let mut grid = Grid::new();
    write_certificate(&grid, "first.pem");
    grid.kill_server();
    grid.gleaner("server --data data --tls-cert key.pem --tls-key key.pem")
        .is_refused("holds no certificate");
    grid.start_server_with("--tls-cert cert.pem --tls-key key.pem");
    let trusting = |line: &str, trusted: &str| {
        let mut command = grid.gleaner(line);
        command
            .env("GLEANER_URL", format!("https://{}", grid.address))
            .env("GLEANER_TOKEN", grid.token())
            .env("SSL_CERT_FILE", trusted);
        command
    };
    let _silent_caller = TcpStream::connect(&grid.address).unwrap();
    let link = trusting("login-link", "first.pem").text();
    let roots = [reqwest::Certificate::from_pem(grid.read("first.pem").as_bytes()).unwrap()];
    let entered = http().tls_certs_only(roots).build().unwrap().get(link.trim()).send().unwrap();
    assert!(header(&entered, "set-cookie").ends_with("; Secure"));

    write_certificate(&grid, "second.pem");
    trusting("status", "second.pem").text();
    trusting("status", "first.pem").is_refused("certificate");
}

/// A server in a network of its own, where 192.0.2.1 is an address beyond loopback.
fn exposed(home: &Home, options: &str) -> Process {
    let setup = "ip link set lo up && ip address add 192.0.2.1/32 dev lo && exec \"$@\"";
    let mut server = Command::new("unshare");
    server.args([
        "--net",
        "sh",
        "-c",
        setup,
        "-",
        env!("CARGO_BIN_EXE_gleaner"),
        "server",
        "--json",
    ]);
    server.args(format!("--listen 0.0.0.0:8640 {options}").split(' ')).current_dir(home.root());
    let server = server.stdout(std::fs::File::create(home.path("ready")).unwrap()).start();
    wait_until("the server", || home.read("ready").ends_with('\n'));
    server
}

fn beside(server: &Process, home: &Home, line: &str) -> Command {
    let line = line.replace("gleaner", env!("CARGO_BIN_EXE_gleaner"));
    let mut command = Command::new("nsenter");
    command.args(["--net", "--target", &server.id().to_string()]).args(line.split(' '));
    command.env_clear().env("PATH", "/usr/bin").env("HOME", home.root()).current_dir(home.root());
    command
}

#[test]
#[ignore = "needs root: use tests/run"]
fn beyond_loopback_a_token_is_enough_for_tls_and_none_travels_in_clear() {
    let home = Home::new();
    let login = |server: &Process, url: &str| {
        beside(server, &home, &format!("gleaner login --token-file data/admin.token {url}"))
    };
    let server = exposed(&home, "--data data");
    login(&server, "http://127.0.0.1:8640").text();
    login(&server, "http://192.0.2.1:8640").is_refused("--plain-http");
    login(&server, "http://192.0.2.1:8640 --plain-http").is_refused("https://");
    login(&server, "https://192.0.2.1:8640").text();
    beside(&server, &home, "curl -f --cacert data/certificate.pem https://localhost:8640/healthz")
        .text();
    home.gleaner("backup --data data backup").text();
    drop(server);

    let restored = exposed(&home, "--data backup");
    beside(&restored, &home, "gleaner status").is_refused("wait until its administrator");
    let admin = home.read("backup/admin.token");
    beside(&restored, &home, "gleaner token confirm").env("GLEANER_TOKEN", admin).text();
    beside(&restored, &home, "gleaner status").text();
    let impostor = exposed(&home, "--data other");
    beside(&impostor, &home, "gleaner status").is_refused("neither the one that the token names");
    let plain = exposed(&home, "--data data --plain-http");
    let worker = "gleaner worker --server http://192.0.2.1:8640 --token-file data/admin.token";
    beside(&plain, &home, worker).is_refused("unencrypted");
    login(&plain, "http://192.0.2.1:8640 --plain-http").text();
    beside(&plain, &home, "gleaner status").text();
}

#[test]
#[ignore = "needs nginx: use tests/run"]
fn everything_works_under_a_path_of_a_reverse_proxy() {
    let (grid, port) = (Grid::new(), free_ports(1));
    let folders = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|it| format!("{it}_temp_path .;"))
        .concat();
    let settings = format!(
        "daemon off; master_process off; pid pid; events {{}}\n\
         http {{ access_log off; {folders} server {{ listen 127.0.0.1:{port};\n\
         location /grid/ {{ proxy_pass {}/; proxy_set_header X-Forwarded-Proto https;\n\
         proxy_set_header X-Forwarded-For 192.0.2.7; }} }} }}",
        grid.url()
    );
    let mut nginx = Command::new("/usr/sbin/nginx");
    let _nginx = nginx
        .args(["-e", "stderr", "-p"])
        .arg(grid.root())
        .arg("-c")
        .arg(grid.write("nginx.conf", settings))
        .start();
    wait_until("nginx", || TcpStream::connect(("127.0.0.1", port)).is_ok());
    let url = format!("http://127.0.0.1:{port}/grid");
    grid.gleaner(&format!("login {url} --token-file data/admin.token")).text();
    let _worker = grid.worker(1);
    grid.finish(grid.submit("1", "echo 1 >out", "outputs = ['out']"));

    let nobody = Visitor { url: url.clone(), ..Visitor::nobody(&grid) };
    grid.api("PUT", "users/admin/password", r#"{"password": "long enough"}"#);
    let login = nobody.ask("GET /jobs/1/units/1").send().unwrap().text().unwrap();
    let next = found_in(&login, r#"name="next" value="([^"]*)""#);
    let entered =
        nobody.post("/login", &[("name", "admin"), ("password", "long enough"), ("next", &next)]);
    assert!(header(&entered, "set-cookie").ends_with("; Secure"));
    let (browser, unit) = (
        nobody.with_cookie_of(&entered),
        entered.url().join(header(&entered, "location")).unwrap(),
    );
    let page = browser.read(unit.as_str().strip_prefix(&url).unwrap());
    let links = regex::Regex::new(r#"(?:href|src)="([^"]*)""#).unwrap();
    for link in links.captures_iter(&page).map(|it| unit.join(&it[1]).unwrap()) {
        assert_eq!(
            browser.status(&format!("GET {}", link.as_str().strip_prefix(&url).unwrap())),
            200,
            "{link}"
        );
    }
    assert!(browser.read("/admin/events").contains("from 192.0.2.7"));
}
