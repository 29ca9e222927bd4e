//! What workers and scavengers call. These messages have a version of their own.

use axum::Json;
use axum::extract::{DefaultBodyLimit, Request};
use axum::middleware::{self, Next};
use axum::response::Response;
use gleaner_protocol::cluster::{ClusterReport, Demand};
use gleaner_protocol::mpi::{Round, RoundReply};
use gleaner_protocol::outlook::Outlook;
use gleaner_protocol::work::{LeaseReply, LeaseRequest, Receipt, Report};
use gleaner_protocol::{PROTOCOL, PROTOCOL_HEADER};
use utoipa_axum::routes;

use super::extract::Body;
use super::{App, Caller, Routes};
use crate::error::{Error, Result};

const MAX_MESSAGE: usize = 64 << 20;

pub fn routes() -> Routes {
    let all = [
        routes!(lease),
        routes!(report),
        routes!(demand),
        routes!(mpi_round),
        routes!(take_outlook),
    ];
    let all = all.into_iter().fold(Routes::new(), Routes::routes);
    all.route_layer(DefaultBodyLimit::max(MAX_MESSAGE))
        .route_layer(middleware::from_fn(check_protocol))
}

macro_rules! message {
    ($name:ident, $request:ty => $reply:ty, $path:tt, $summary:tt) => {
        #[utoipa::path(post, path = $path, summary = $summary, tag = "internal",
                    description = "Only for Gleaner's own programs: it may change in any release.",
                    request_body = Object, responses((status = 200)))]
        async fn $name(
            app: App,
            caller: Caller,
            Body(request): Body<$request>,
        ) -> Result<Json<$reply>> {
            app.$name(caller.0, request).await.map(Json)
        }
    };
}

message!(lease, LeaseRequest => LeaseReply, "/work/lease", "A worker asks for units");
message!(report, Report => Receipt, "/work/report", "A worker reports on its units");
message!(demand, ClusterReport => Demand, "/work/demand", "A scavenger asks what work waits");
message!(mpi_round, Round => RoundReply, "/work/mpi", "A scavenger asks for MPI jobs");
message!(take_outlook, Outlook => (), "/work/outlook", "A scavenger shows its cluster");

async fn check_protocol(request: Request, next: Next) -> Result<Response> {
    let spoken = request.headers().get(PROTOCOL_HEADER).and_then(|value| value.to_str().ok());
    if spoken.and_then(|version| version.parse().ok()) == Some(PROTOCOL) {
        return Ok(next.run(request).await);
    }
    Err(Error::Conflict(format!(
        "the server speaks protocol {PROTOCOL} (Gleaner {}), not {}; upgrade the older side",
        env!("CARGO_PKG_VERSION"),
        spoken.unwrap_or("none")
    )))
}
