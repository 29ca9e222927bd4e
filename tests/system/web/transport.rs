//! TLS, and a reverse proxy.

use std::net::TcpStream;
use std::process::Command;

use super::{Visitor, found_in, header, http};
use crate::support::{Grid, Run, free_ports, wait_until};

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
