//! The HTTP routes, and the limits on a request's size and on the queue.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::BodyDataStream;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tokio::time::timeout;

use super::engine::{Client, Job};
use super::error::ApiError;
use super::reply::Reply;
use super::{Shared, access, request};

/// A client that takes longer to send its body loses its place.
const BODY_TIMEOUT: Duration = Duration::from_secs(60);
/// For this long, the body of a refused request is read and dropped. A client that is cut off while it sends would see
/// a broken connection in place of the refusal.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) fn router(shared: Shared) -> Router {
    let routes = "the routes are POST /v1/chat/completions, GET /v1/models and GET /health";
    Router::new()
        .route("/health", get(async || Json(json!({"status": "ok"}))))
        .route("/v1/models", get(models))
        .route("/v1/chat/completions", post(chat))
        .fallback(async move || ApiError::new(StatusCode::NOT_FOUND, routes))
        .method_not_allowed_fallback(async move || ApiError::new(StatusCode::METHOD_NOT_ALLOWED, routes))
        .with_state(Arc::new(shared))
}

async fn models(State(shared): State<Arc<Shared>>, headers: HeaderMap) -> Result<Json<Value>, ApiError> {
    access::check(&headers, shared.api_key)?;
    let models = shared.models.iter().map(|id| json!({"id": id, "object": "model", "created": 0, "owned_by": "vlft"}));
    Ok(Json(json!({"object": "list", "data": Vec::from_iter(models)})))
}

async fn chat(State(shared): State<Arc<Shared>>, request: Request) -> Result<Response, ApiError> {
    let (head, body) = request.into_parts();
    let mut body = body.into_data_stream();
    let (place, bytes) = match admit(&shared, &head.headers, &mut body).await {
        Ok(admitted) => admitted,
        Err(refusal) => {
            timeout(DRAIN_TIMEOUT, async { while let Some(Ok(_)) = body.next().await {} }).await.ok();
            return Err(refusal);
        }
    };
    // The place goes along, so that it is held for as long as the body is, even if the client hangs up.
    let for_thread = shared.clone();
    let prepared = tokio::task::spawn_blocking(move || (request::prepare(&bytes, &for_thread), place)).await;
    let (prepared, place) = prepared.map_err(|_| ApiError::internal())?;
    let (request, options) = prepared?;
    let (events, receiver) = mpsc::unbounded_channel();
    shared.jobs.send(Job { request, client: Client { events, _place: place } }).map_err(|_| ApiError::internal())?;
    let is_streamed = options.is_streamed;
    let reply = Reply::new(shared, options, receiver);
    Ok(if is_streamed { streamed(reply) } else { Json(reply.whole().await?).into_response() })
}

/// A body is kept only once its request has a place, which bounds the memory of all.
async fn admit(
    shared: &Shared,
    headers: &HeaderMap,
    body: &mut BodyDataStream,
) -> Result<(OwnedSemaphorePermit, Vec<u8>), ApiError> {
    access::check(headers, shared.api_key)?;
    let limit = shared.max_body_bytes;
    let too_large = || {
        let message = format!("the body is larger than {} MiB; send less, or raise --max-body-mib", limit >> 20);
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    };
    let announced = headers.get(header::CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse::<usize>().ok());
    if announced > Some(limit) {
        return Err(too_large());
    }
    let is_full =
        |_| ApiError::new(StatusCode::TOO_MANY_REQUESTS, "the queue is full; try again, or raise --max-queue");
    let place = shared.places.clone().try_acquire_owned().map_err(is_full)?;
    let read = async {
        let mut bytes = Vec::new();
        while let Some(chunk) = body.next().await {
            bytes.extend_from_slice(
                &chunk.map_err(|_| ApiError::new(StatusCode::BAD_REQUEST, "the body is cut short"))?,
            );
            if bytes.len() > limit {
                return Err(too_large());
            }
        }
        Ok(bytes)
    };
    let too_slow = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body took more than a minute to arrive");
    Ok((place, timeout(BODY_TIMEOUT, read).await.map_err(too_slow)??))
}

fn streamed(mut reply: Reply) -> Response {
    let opening = reply.opening();
    let passes = stream::unfold(Some(reply), async |reply| {
        let mut reply = reply.filter(|reply| !reply.is_finished())?;
        Some(match reply.chunks().await {
            Ok(chunks) => (stream::iter(chunks), Some(reply)),
            Err(error) => (stream::iter(vec![error.body()]), None),
        })
    });
    let data = stream::iter([opening]).chain(passes.flatten()).map(|chunk| chunk.to_string());
    let events =
        data.chain(stream::iter(["[DONE]".to_owned()])).map(|data| Ok::<_, Infallible>(Event::default().data(data)));
    Sse::new(events).keep_alive(KeepAlive::default()).into_response()
}
