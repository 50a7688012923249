//! Who may use the server.

use std::net::IpAddr;

use axum::http::{HeaderMap, StatusCode, Uri, header};

use super::error::ApiError;

/// With a key, its bearer. Without one, programs on this machine: a web page can reach loopback too, under its own
/// origin or through a name that it has pointed there, and is refused.
pub(super) fn check(headers: &HeaderMap, api_key: Option<blake3::Hash>) -> Result<(), ApiError> {
    let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let refusal = match api_key {
        Some(key) => {
            let sent = text(header::AUTHORIZATION).and_then(|value| value.split_once(' '));
            // Digests are compared in constant time.
            let is_right = sent.is_some_and(|(scheme, sent)| {
                scheme.eq_ignore_ascii_case("bearer") && blake3::hash(sent.trim().as_bytes()) == key
            });
            (!is_right).then_some((
                StatusCode::UNAUTHORIZED,
                "the API key is missing or wrong; send `Authorization: Bearer KEY`",
            ))
        }
        None => {
            let is_local = [header::HOST, header::ORIGIN].into_iter().filter_map(text).all(names_loopback);
            let remedy = "without an API key, the server answers only to localhost; start it with --api-key";
            (!is_local).then_some((StatusCode::FORBIDDEN, remedy))
        }
    };
    refusal.map_or(Ok(()), |(status, message)| Err(ApiError::new(status, message)))
}

fn names_loopback(address: &str) -> bool {
    let uri = address.parse::<Uri>().unwrap_or_default();
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
}
