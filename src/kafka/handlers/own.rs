//! The requests behind `whittle group`, `whittle mirror` and `whittle backup`.

use crate::kafka::Context;
use crate::protocol::{CountLiveRequest, CountLiveResponse};

pub async fn count_live(context: &Context, request: CountLiveRequest) -> CountLiveResponse {
    let service = context.service();
    let outcome = service
        .count_live(&context.caller, &request.topic, &request.from)
        .await;
    let (error_code, message) = context.status(&outcome);
    CountLiveResponse {
        error_code,
        error_message: message.map(|it| it.to_string()),
        counts: outcome.into_iter().flatten().map(Result::ok).collect(),
    }
}
