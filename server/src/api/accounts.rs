//! Users and tokens.

use axum::Json;
use axum::http::StatusCode;
use gleaner_protocol::accounts::{
    Credentials, Identity, LoginLink, NewPassword, NewToken, NewUser, TokenStatus, User, UserChange,
};
use gleaner_protocol::jobs::{Page, PageQuery};
use gleaner_workunits::Name;
use utoipa_axum::routes;

use super::extract::{Body, Path, Query};
use super::{App, Caller, Created, Routes, created};
use crate::error::Result;

pub fn routes() -> Routes {
    let all = [
        routes!(identity),
        routes!(login_link),
        routes!(users, add_user),
        routes!(change_user),
        routes!(set_password),
        routes!(tokens, add_token),
        routes!(revoke_token),
        routes!(confirm_tokens),
    ];
    all.into_iter().fold(Routes::new(), Routes::routes)
}

/// Say who the server is, and who it takes you for
#[utoipa::path(get, path = "/identity", responses((status = 200, body = Identity)))]
async fn identity(app: App, caller: Caller) -> Json<Identity> {
    Json(app.identity(caller.0))
}

/// Make a link that logs a browser in as you, once
#[utoipa::path(post, path = "/login-links", responses((status = 201, body = LoginLink)))]
async fn login_link(app: App, caller: Caller) -> Result<Created<LoginLink>> {
    app.login_link(caller.0).await.map(created)
}

/// List the users (administrators)
#[utoipa::path(get, path = "/users", params(PageQuery), responses((status = 200, body = Page<User>)))]
async fn users(
    app: App,
    caller: Caller,
    Query(query): Query<PageQuery>,
) -> Result<Json<Page<User>>> {
    app.users(&caller, &query).await.map(Json)
}

/// Add a user, and get their first token (administrators)
#[utoipa::path(post, path = "/users", request_body = NewUser, responses((status = 201, body = Credentials)))]
async fn add_user(
    app: App,
    caller: Caller,
    Body(new): Body<NewUser>,
) -> Result<Created<Credentials>> {
    app.add_user(caller.0, new).await.map(created)
}

/// Change a user (administrators)
#[utoipa::path(patch, path = "/users/{name}", request_body = UserChange, responses((status = 200, body = User)))]
async fn change_user(
    app: App,
    caller: Caller,
    Path(name): Path<Name>,
    Body(change): Body<UserChange>,
) -> Result<Json<User>> {
    app.change_user(caller.0, name, change, None).await.map(Json)
}

/// Set your password, or as an administrator anybody's; that user's browsers are logged out
#[utoipa::path(put, path = "/users/{name}/password", request_body = NewPassword, responses((status = 204)))]
async fn set_password(
    app: App,
    caller: Caller,
    Path(name): Path<Name>,
    Body(new): Body<NewPassword>,
) -> Result<StatusCode> {
    app.set_password(&caller, &name, new, None).await.map(|()| StatusCode::NO_CONTENT)
}

/// List your tokens, or as an administrator all
#[utoipa::path(get, path = "/tokens", params(PageQuery), responses((status = 200, body = Page<TokenStatus>)))]
async fn tokens(
    app: App,
    caller: Caller,
    Query(query): Query<PageQuery>,
) -> Result<Json<Page<TokenStatus>>> {
    app.tokens(&caller, &query).await.map(Json)
}

/// Make a token for yourself, or as an administrator for any account
#[utoipa::path(post, path = "/tokens", request_body = NewToken, responses((status = 201, body = Credentials)))]
async fn add_token(
    app: App,
    caller: Caller,
    Body(new): Body<NewToken>,
) -> Result<Created<Credentials>> {
    app.add_token(caller.0, new).await.map(created)
}

/// Revoke a token; its owner's browsers are logged out
#[utoipa::path(delete, path = "/tokens/{id}", responses((status = 204)))]
async fn revoke_token(app: App, caller: Caller, Path(id): Path<i64>) -> Result<StatusCode> {
    app.revoke_token(caller.0, id, None).await.map(|()| StatusCode::NO_CONTENT)
}

/// After a restore, admit the backup's tokens and users again (administrators)
#[utoipa::path(post, path = "/tokens/confirm", responses((status = 204)))]
async fn confirm_tokens(app: App, caller: Caller) -> Result<StatusCode> {
    app.confirm_tokens(caller.0).await.map(|()| StatusCode::NO_CONTENT)
}
