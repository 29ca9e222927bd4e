//! Every route against every role.

use std::collections::BTreeSet;

use gleaner_protocol::{PROTOCOL, PROTOCOL_HEADER};
use gleaner_workunits::Digest;
use reqwest::blocking::Response;

use super::Visitor;
use crate::support::{Grid, Run};

/// A route, who may use it, and its body. The letters stand for nobody, a volunteer, a cluster, a
/// stranger from another project, a read-only user, a member, an operator who is no member, an
/// administrator, and the same with a worker's token.
const ROUTES: &str = r#"
GET /healthz                                     nvcsrmoaw
GET /assets/gleaner.css                          nvcsrmoaw
GET /assets/gleaner.js                           nvcsrmoaw
GET /assets/gleaner.svg                          nvcsrmoaw
GET /login                                       nvcsrmoaw
POST /login                                      nvcsrmoaw name=spare&password=long+enough
GET /metrics                                     ---srmoa-
GET /                                            ---srmoa-
GET /jobs                                        ---srmoa-
GET /projects/{name}                             ----rmoa-
GET /jobs/{id}                                   ----rmoa-
POST /jobs/{id}                                  -----moa- do=retry
GET /jobs/{id}/units/{index}                     ----rmoa-
GET /jobs/{id}/units/{index}/attempts/{number}/{stream} ----rmoa-
GET /jobs/{id}/units/{index}/checkpoints/{number}/{sequence} ----rmoa-
GET /jobs/{id}/units/{index}/file                ----rmoa-
GET /pictures/{sha256}                           ----rmoa-
GET /jobs/{id}/downloads/{name}                  ----rmoa-
GET /blobs/{sha256}                              ----rmoa-
GET /clusters/{name}                             ---srmoa-
POST /clusters/{name}                            ------oa- do=resume
GET /submit/{kind}                               ---s-moa-
POST /submit/{kind}                              -----m-a- command=true&range=1&project=ours
GET /report                                      ---srmoa-
GET /workers                                     ---srmoa-
GET /report.csv                                  ---srmoa-
GET /volunteers                                  ---srmoa-
POST /volunteers                                 -------a- name=new1
POST /volunteers/{name}                          -------a- disabled=on
GET /admin/users                                 -------a-
POST /admin/users                                -------a- name=new1&role=member
GET /admin/users/{name}                          -------a-
POST /admin/users/{name}                         -------a- role=member
GET /admin/projects                              -------a-
POST /admin/projects                             -------a- name=new1&weight=1
GET /admin/projects/{name}                       -------a-
POST /admin/projects/{name}                      -------a- weight=2
GET /admin/clusters                              -------a-
POST /admin/clusters                             -------a- name=new1
POST /admin/clusters/{name}                      -------a-
GET /admin/events                                ------oa-
GET /tokens                                      ---srmoa-
POST /tokens                                     ---srmoa- label=x
POST /tokens                                     -------a- cluster=alpha
POST /tokens                                     -------a- volunteer=ann
POST /tokens/{id}/revoke                         -------a-
GET /account                                     ---srmoa-
POST /account                                    ---srmoa- password=long+enough&again=long+enough
POST /logout                                     ---srmoa-
GET /api/v1/openapi.json                         -vcsrmoaw
GET /api/v1/identity                             -vcsrmoaw
POST /api/v1/login-links                         ---srmoa-
GET /api/v1/users                                -------a-
POST /api/v1/users                               -------a- {"name":"new2"}
PATCH /api/v1/users/{name}                       -------a- {"role":"admin"}
PUT /api/v1/users/{name}/password                -------a- {"password":"long enough"}
GET /api/v1/tokens                               ---srmoa-
POST /api/v1/tokens                              ---srmoa- {}
POST /api/v1/tokens                              -------a- {"user":"spare"}
POST /api/v1/tokens                              -------a- {"cluster":"alpha"}
POST /api/v1/tokens                              -------a- {"volunteer":"ann"}
DELETE /api/v1/tokens/{id}                       -------a-
POST /api/v1/tokens/confirm                      -------a-
GET /api/v1/projects                              ---srmoa-
POST /api/v1/projects                            -------a- {"name":"new2"}
PATCH /api/v1/projects/{name}                    -------a- {"weight":2}
GET /api/v1/clusters                             ---srmoa-
POST /api/v1/clusters                            -------a- {"name":"new2"}
GET /api/v1/clusters/{name}                      ---srmoa-
PATCH /api/v1/clusters/{name}                    -------a- {"retired":false}
GET /api/v1/clusters/{name}/loads                ---srmoa-
PUT /api/v1/clusters/{name}/restraint            ------oa- {}
GET /api/v1/volunteers                           -v-srmoa-
POST /api/v1/volunteers                          -------a- {"name":"new2"}
PATCH /api/v1/volunteers/{name}                  -------a- {"disabled":false}
GET /api/v1/workers                              ---srmoa-
GET /api/v1/usage                                ---srmoa-
GET /api/v1/events                               ------oa-
GET /api/v1/blobs/{sha256}                       ----rmoa-
POST /api/v1/small-blobs                         ---srmoa- []
PUT /api/v1/blobs/{sha256}                       -vcs-moaw answer
PATCH /api/v1/blobs/{sha256}                     -vcs-moaw answer
GET /api/v1/jobs                                 ---srmoa-
POST /api/v1/jobs                                -----m-a- {"project":"ours","command":["a"],"split":{"open":true}}
POST /api/v1/jobs                                -------a- {"project":"theirs","inputs_from":[1],"command":["a"],"split":{"open":true}}
POST /api/v1/mpi/jobs                            -----m-a- {"project":"ours","command":["a"],"mpi":{"ranks":1,"time":"1h"}}
POST /api/v1/mpi/estimates                       ---srmoa- {"mpi":{"ranks":1,"time":"1h"}}
GET /api/v1/jobs/{id}                            ----rmoa-
GET /api/v1/jobs/{id}/results                    ----rmoa-
GET /api/v1/jobs/{id}/table                      ----rmoa-
GET /api/v1/jobs/{id}/attempts                    ----rmoa-
GET /api/v1/jobs/{id}/events                     ----rmoa-
GET /api/v1/jobs/{id}/failures                   ----rmoa-
GET /api/v1/jobs/{id}/map                        ----rmoa-
GET /api/v1/jobs/{id}/units/{index}              ----rmoa-
POST /api/v1/jobs/{id}/units                     -----m-a- {"units":[]}
POST /api/v1/jobs/{id}/pause                     -----moa-
POST /api/v1/jobs/{id}/resume                    -----moa-
POST /api/v1/jobs/{id}/retry                     -----moa-
POST /api/v1/jobs/{id}/sample                    -----moa- {"units":1}
POST /api/v1/jobs/{id}/units/cancel              -----moa- {"units":[1]}
POST /api/v1/jobs/{id}/units/retry               -----moa- {"units":[1]}
POST /api/v1/jobs/{id}/cancel                    -----moa-
POST /api/v1/jobs/{id}/close                     -----m-a-
POST /api/v1/jobs/{id}/rerun                     -----m-a-
POST /api/v1/jobs/{id}/units/{index}/peek        -----m-a- {"file":"out"}
POST /api/v1/jobs/{id}/update                    -----m-a- {"dry_run":true,"job":{"project":"ours","command":["a"],"split":{"range":"1"}}}
DELETE /api/v1/jobs/{id}                          -----m-a-
POST /api/v1/work/lease                          -vcs-moaw {SENDER,"sequence":1,"holding":[],"wait":"0s","offer":{"capacity":NONE,"free":NONE,"loads":[],"platform":{}}}
POST /api/v1/work/report                         -vcs-moaw {SENDER,"events":[],"holding":[],"farewell":true}
POST /api/v1/work/demand                         --c------ {"projects":[],"profile":{},"placeholders":{}}
POST /api/v1/work/mpi                            --c------ {"installation":INSTALLATION,"news":[]}
POST /api/v1/work/outlook                        --c------ {}
"#;

fn rows() -> impl Iterator<Item = (String, &'static str, &'static str)> {
    ROUTES.trim().lines().map(|line| {
        let (method, rest) = line.split_once(' ').unwrap();
        let (path, rest) = rest.split_once(' ').unwrap();
        let (allowed, body) = rest.trim().split_at(9);
        (format!("{method} {path}"), allowed, body.trim())
    })
}

#[test]
fn every_route_has_a_row() {
    let listed = BTreeSet::from_iter(rows().map(|(route, ..)| route));
    assert_eq!(listed, BTreeSet::from_iter(gleaner_server::routes()));
}

/// Job 1 of the project `ours` is done, and job 2 has failed with a checkpoint.
fn stage(grid: &Grid) -> [Visitor; 9] {
    ["ours", "theirs"]
        .iter()
        .for_each(|name| drop(grid.gleaner(&format!("project add {name}")).text()));
    // These have the tokens 2 and 3.
    grid.gleaner("user add spare").text();
    grid.gleaner("token add --user spare").text();
    grid.api("PUT", "users/spare/password", r#"{"password": "long enough"}"#);
    let worker = grid.worker(1);
    grid.finish(grid.submit(
        "1",
        "printf answer >out; printf '\\xff\\xd8\\xff' >jpeg",
        "project = 'ours'\noutputs = ['out', 'jpeg']",
    ));
    let script = "(($GLEANER_RESUMED)) || [[ -e $TEST/saved ]] || { truncate -s 5M state; touch $TEST/saved; exit 75; }; exit 1";
    grid.finish(grid.submit("1", script, "project = 'ours'\ncheckpoint.files = ['state']"));
    drop(worker);

    let user = |line: &str| Visitor::made_by(grid, &format!("user add {line}"));
    [
        Visitor::nobody(grid),
        Visitor::made_by(grid, "volunteer add ann"),
        Visitor::made_by(grid, "cluster add alpha"),
        user("stranger --project theirs"),
        user("reader --role read-only --project ours"),
        user("member --project ours"),
        user("operator --role operator --no-project"),
        Visitor::admin(grid),
        Visitor::made_by(grid, "token add --worker"),
    ]
}

fn filled(route: &str) -> String {
    let blob = Digest::of("answer").to_string();
    let values = [
        ("/projects/{name}", "/projects/ours"),
        ("/clusters/{name}", "/clusters/alpha"),
        ("/volunteers/{name}", "/volunteers/new1"),
        ("/users/{name}", "/users/spare"),
        ("/tokens/{id}/", "/tokens/2/"),
        ("/tokens/{id}", "/tokens/3"),
        (
            "{id}/units/{index}/checkpoints/{number}/{sequence}",
            "2/units/1/checkpoints/1/1?name=state",
        ),
        ("{index}/file", "1/file?name=out"),
        ("pictures/{sha256}", &format!("pictures/{}", Digest::of(b"\xff\xd8\xff"))),
        ("{name}", "files.tar"),
        ("{kind}", "units"),
        ("{stream}", "stdout"),
        ("{sha256}", &format!("{blob}?offset=0&size=6")),
        ("{id}", "1"),
        ("{index}", "1"),
        ("{number}", "1"),
    ];
    values.iter().fold(route.to_owned(), |route, (name, value)| route.replace(name, value))
}

fn send(visitor: &Visitor, route: &str, body: &str, csrf: &str) -> Response {
    match route.strip_prefix("POST ").filter(|path| !path.starts_with("/api/")) {
        Some(path @ "/submit/units") => visitor.upload(
            path,
            csrf,
            &Vec::from_iter(body.split('&').filter_map(|it| it.split_once('='))),
            &[],
        ),
        Some(_) => visitor.ask(route).body(format!("csrf={csrf}&{body}")).send().unwrap(),
        None => visitor
            .ask(route)
            .header(PROTOCOL_HEADER, PROTOCOL)
            .body(body.to_owned())
            .send()
            .unwrap(),
    }
}

#[test]
fn every_route_admits_just_its_roles_and_no_forged_form() {
    let grid = Grid::new();
    let programs = stage(&grid);
    let browsers: [Visitor; 9] = std::array::from_fn(|role| {
        if (3..8).contains(&role) { programs[role].in_a_browser() } else { programs[role].clone() }
    });
    let (secrets, installation) = (
        browsers.each_ref().map(Visitor::csrf),
        grid.api("GET", "identity", "").1["installation"].to_string(),
    );
    let mut wrong = Vec::new();
    for (template, allowed, body) in rows() {
        let (route, is_api) = (filled(&template), template.contains(" /api/"));
        if route.starts_with("POST") && !is_api && route != "POST /login" {
            assert_eq!(
                send(&browsers[7], &route, body, &secrets[5]).status(),
                403,
                "a forged {route}"
            );
        }
        let mut roles = Vec::from_iter(allowed.chars().enumerate());
        // The refused go first, while there is still something to refuse.
        roles.sort_by_key(|&(_, letter)| letter != '-');
        for (role, letter) in roles {
            let sender = format!(
                r#""sender":{{"installation":INSTALLATION,"worker":"{role}{:030}","node":"n"}}"#,
                0
            );
            let body = body.replace("SENDER", &sender).replace("INSTALLATION", &installation);
            let body = body.replace("NONE", r#"{"cores":0,"memory":"0B","gpus":0}"#);
            let response = send(
                if is_api { &programs[role] } else { &browsers[role] },
                &route,
                &body,
                &secrets[role],
            );
            let (status, text) = (response.status().as_u16(), response.text().unwrap());
            let is_right = match (letter, role) {
                ('-', 0) => status == 401,
                ('-', _) => status == 403,
                // What is too late to be done, or has just been done by another, was still allowed.
                _ => {
                    matches!(status, 200..=303 | 409)
                        || (status == 404 && route.starts_with("DELETE /api/v1/jobs"))
                }
            };
            wrong.extend((!is_right).then(|| {
                format!("{route}, role {role}: {status} {:.200}", text.replace('\n', " "))
            }));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn nothing_of_another_project_shows_in_lists_or_comes_by_its_hash() {
    let grid = Grid::new();
    let [_, _, _, stranger, _, member, ..] = stage(&grid);
    for path in
        ["/", "/jobs", "/api/v1/jobs", "/api/v1/jobs?project=ours", "/api/v1/usage", "/report.csv"]
    {
        let shows = |visitor: &Visitor| {
            ["program", "ours,admin", r#""user":"admin""#]
                .iter()
                .any(|it| visitor.read(path).contains(it))
        };
        assert!(shows(&member) && !shows(&stranger), "{path}");
    }
    let job = format!(
        r#"{{"project": "theirs", "command": ["a"], "split": {{"table": "{}"}}}}"#,
        Digest::of("answer")
    );
    let refusal = stranger.ask("POST /api/v1/jobs").body(job).send().unwrap().text().unwrap();
    assert!(refusal.contains("has not been uploaded"), "{refusal}");
    assert_eq!(member.in_a_browser().status("GET /api/v1/jobs"), 401, "the API takes no cookie");

    // Its worker runs only its own project's units, although the other's came first.
    let (ours, theirs) = (
        grid.submit("1", "true", "project = 'ours'"),
        grid.submit("1", "true", "project = 'theirs'"),
    );
    let _worker = grid.worker_command(4).env("GLEANER_TOKEN", stranger.token.unwrap()).start();
    grid.finish(theirs);
    assert_eq!(grid.leases(ours).len(), 0);
}
