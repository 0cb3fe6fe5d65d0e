//! The public gRPC service. A call is spelled as `/generate`'s body, and then takes that route's way.

use std::sync::Arc;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use lockstep_common::VERSION;
use lockstep_common::ids::Token;
use lockstep_common::sampling::Choice;
use lockstep_proto::inference::inference_server::{Inference, InferenceServer, SERVICE_NAME};
use lockstep_proto::inference::{
    AbortReply, AbortRequest, Alternative, DESCRIPTORS, Finish, GenerateReply, GenerateRequest,
    InfoReply, InfoRequest, Position, SamplingParams, TokenizeReply, TokenizeRequest, finish,
};
use prost::Message;
use tokio::net::TcpListener;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status};
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use super::body::MAX_BODY_BYTES;
use super::error::{ApiError, Result};
use super::fields::Fields;
use super::generate::{Generate, Sample};
use super::output::{Delta, Ending, Matched};
use super::reply::Route;
use super::{App, access, socket};
use crate::handle::State;

/// Serves until `close`, and then until every call has ended. Only health needs no key.
pub async fn serve(
    listener: TcpListener,
    app: Arc<App>,
    close: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    tracing::info!("listening for gRPC on {}", listener.local_addr()?);
    let key = app.settings.api_key.clone();
    let guard = move |call: Request<()>| {
        access::check(key.as_ref(), call.metadata().as_ref())?;
        Ok(call)
    };
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let (reporter, health) = tonic_health::server::health_reporter();
    let inference =
        InferenceServer::new(Service(app.clone())).max_decoding_message_size(MAX_BODY_BYTES);
    let connections = TcpIncoming::from(listener).inspect_ok(socket::tune);
    let server = Server::builder()
        .add_service(health)
        .add_service(InterceptedService::new(reflection().build_v1()?, guard.clone()))
        .add_service(InterceptedService::new(reflection().build_v1alpha()?, guard.clone()))
        .add_service(InterceptedService::new(inference, guard))
        .serve_with_incoming_shutdown(connections, close);
    tokio::select! {
        // The reporter starts out as serving, which no caller may see.
        biased;
        never = report_health(&app, reporter) => never,
        outcome = server => Ok(outcome?),
    }
}

/// Follows `/health`, for the server as a whole and for the service by name.
async fn report_health<T>(app: &App, reporter: HealthReporter) -> T {
    let mut states = app.engine.states();
    loop {
        let status = match *states.borrow_and_update() {
            State::Serving(_) => ServingStatus::Serving,
            State::Recovering(_) | State::Unavailable(_) => ServingStatus::NotServing,
        };
        for service in ["", SERVICE_NAME] {
            reporter.set_service_status(service, status).await;
        }
        if states.changed().await.is_err() {
            return std::future::pending().await;
        }
    }
}

struct Service(Arc<App>);

type Answer<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl Inference for Service {
    type GenerateStream = BoxStream<'static, Result<GenerateReply, Status>>;

    async fn generate(&self, call: Request<GenerateRequest>) -> Answer<Self::GenerateStream> {
        let request = call.into_inner();
        let room = self.0.intake.room_for(request.encoded_len())?;
        let prepared = self.0.prepare(move |job| {
            let (body, _room) = (as_body(request)?, room);
            Ok(Generate::read(Fields::parse(&body)?, job, "")?.samples)
        });
        let (mut samples, job) = prepared.await?;
        let replies = job.start()?.map(move |news| {
            let (index, delta) = news?;
            Ok(reply(index, &mut samples[index], delta))
        });
        Ok(Response::new(replies.boxed()))
    }

    async fn abort(&self, call: Request<AbortRequest>) -> Answer<AbortReply> {
        let AbortRequest { rid, abort_all } = call.into_inner();
        self.0.engine.abort((!abort_all).then_some(rid));
        Ok(Response::new(AbortReply {}))
    }

    async fn tokenize(&self, call: Request<TokenizeRequest>) -> Answer<TokenizeReply> {
        let TokenizeRequest { text, add_special_tokens } = call.into_inner();
        let (app, room) = (self.0.clone(), self.0.intake.room_for(text.len())?);
        let encoded = self.0.blocking(move || {
            let _room = room;
            let tokens = app.text.vocabulary.encode(&text, add_special_tokens.unwrap_or(true));
            tokens.map_err(|error| ApiError::invalid("text", error))
        });
        Ok(Response::new(TokenizeReply { tokens: encoded.await? }))
    }

    async fn info(&self, _: Request<InfoRequest>) -> Answer<InfoReply> {
        let App { settings, model, .. } = &*self.0;
        Ok(Response::new(InfoReply {
            served_model_name: settings.served_model().to_owned(),
            model_path: settings.model_path.clone(),
            tokenizer_path: settings.tokenizer().to_owned(),
            architecture: model.architecture.clone(),
            vocab_size: model.vocab as u32,
            context_length: self.0.limits()?.context as u32,
            max_total_num_tokens: self.0.figures().await?.pool_tokens as u64,
            version: VERSION.to_owned(),
        }))
    }
}

fn as_body(request: GenerateRequest) -> Result<Vec<u8>> {
    request.sampling_params.as_ref().map_or(Ok(()), check_finite)?;
    serde_json::to_vec(&request).map_err(ApiError::internal)
}

/// JSON would spell these as null, which asks for the default.
fn check_finite(params: &SamplingParams) -> Result<()> {
    for (field, value) in [
        ("temperature", params.temperature),
        ("top_p", params.top_p),
        ("min_p", params.min_p),
        ("frequency_penalty", params.frequency_penalty),
        ("presence_penalty", params.presence_penalty),
        ("repetition_penalty", params.repetition_penalty),
    ] {
        if value.is_some_and(|value| !value.is_finite()) {
            return Err(ApiError::invalid(field, "expected a finite number"));
        }
    }
    Ok(())
}

fn reply(index: usize, sample: &mut Sample, delta: Delta) -> GenerateReply {
    sample.completion_tokens += delta.generated.len();
    let mut reply = GenerateReply {
        id: sample.id.clone(),
        index: index as u32,
        output_ids: delta.generated.iter().map(|choice| choice.token).collect(),
        finish: delta.ending.as_ref().map(|ending| finish(ending, sample, &delta)),
        ..GenerateReply::default()
    };
    if let Some(scoring) = sample.scoring {
        let position = |choice| position(choice, scoring.top);
        let first = sample.unscored.take().map(|token| Position { token, ..Position::default() });
        reply.input_logprobs = first.into_iter().chain(delta.scored.iter().map(position)).collect();
        reply.output_logprobs = delta.generated.iter().map(position).collect();
    }
    GenerateReply { text: delta.text, ..reply }
}

fn position(choice: &Choice, top: usize) -> Position {
    let list = |entries: &[(Token, f32)]| {
        entries.iter().map(|&(token, logprob)| Alternative { token, logprob }).collect()
    };
    let (top, asked) = choice.top.split_at(top);
    Position {
        token: choice.token,
        logprob: Some(choice.logprob),
        top: list(top),
        asked: list(asked),
    }
}

fn finish(ending: &Ending, sample: &Sample, delta: &Delta) -> Finish {
    Finish {
        reason: ending.reason().to_owned(),
        matched: ending.matched().map(|matched| match matched {
            Matched::Token(token) => finish::Matched::MatchedToken(*token),
            Matched::Text(text) => finish::Matched::MatchedText(text.clone()),
        }),
        prompt_tokens: sample.prompt_tokens as u32,
        completion_tokens: sample.completion_tokens as u32,
        cached_tokens: delta.cached_tokens as u32,
    }
}
