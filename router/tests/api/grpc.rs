//! The gRPC service, through the generated client.

use futures::{StreamExt, stream};
use lockstep_proto::inference::inference_client::InferenceClient;
use lockstep_proto::inference::*;
use lockstep_router::handle::{Command, Figures, State};
use lockstep_router::request;
use serde_json::json;
use tonic::transport::Channel;
use tonic::{Code, Request, Status, Streaming};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use tonic_reflection::pb::v1::ServerReflectionRequest;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;

use crate::model::{BOS, WORD, bytes};
use crate::server::{CONTEXT, Server};

fn channel(server: &Server) -> Channel {
    let endpoint = Channel::from_shared(format!("http://{}", server.grpc_address)).unwrap();
    server.wait(endpoint.connect()).unwrap()
}

fn generate(server: &Server, request: GenerateRequest) -> Result<Streaming<GenerateReply>, Status> {
    Ok(server.wait(InferenceClient::new(channel(server)).generate(request))?.into_inner())
}

fn with_params(params: SamplingParams) -> GenerateRequest {
    GenerateRequest { text: Some("q".into()), sampling_params: Some(params), ..Default::default() }
}

#[test]
fn a_call_makes_the_request_that_http_does_and_streams_what_is_new() {
    let mut server = Server::new();
    let params = json!({"temperature": 0.7, "seed": 5, "stop": ["!"], "logit_bias": {"9": 1}});
    let body = json!({
        "text": "q", "sampling_params": params, "return_logprob": true, "logprob_start_len": 0,
        "top_logprobs_num": 1, "token_ids_logprob": [3],
    });
    let (over_http, _) = server.exchange("/generate", body, &[]);
    let request = GenerateRequest {
        rid: Some("mine".into()),
        return_logprob: true,
        logprob_start_len: Some(0),
        top_logprobs_num: 1,
        token_ids_logprob: vec![3],
        ..with_params(SamplingParams {
            temperature: Some(0.7),
            seed: Some(5),
            stop: vec!["!".into()],
            logit_bias: [(9, 1.0)].into(),
            ..Default::default()
        })
    };
    let mut replies = generate(&server, request).unwrap();
    let running = server.submitted();
    assert_eq!(running.request, over_http);

    running.send(&bytes("a"), None);
    let first = server.wait(replies.message()).unwrap().unwrap();
    assert_eq!((&*first.id, &*first.text, first.finish), ("mine", "a", None));
    assert_eq!(first.input_logprobs, [Position { token: BOS, ..Default::default() }]);
    let one = |token| vec![Alternative { token, logprob: -(token as f32) }];
    let position = Position { token: 97, logprob: Some(-97.0), top: one(97), asked: one(3) };
    assert_eq!(first.output_logprobs, [position]);

    running.send(&bytes("b!"), None);
    let last = server.wait(replies.message()).unwrap().unwrap();
    assert_eq!((&*last.text, last.output_ids, last.input_logprobs), ("b", bytes("b!"), vec![]));
    let finish = Finish {
        reason: "stop".into(),
        matched: Some(finish::Matched::MatchedText("!".into())),
        prompt_tokens: 2,
        completion_tokens: 3,
        cached_tokens: 2,
    };
    assert_eq!(last.finish, Some(finish));
    assert_eq!(server.wait(replies.message()).unwrap(), None);
}

#[test]
fn failures_have_their_codes_and_leaving_cancels() {
    let mut server = Server::new();
    for (field, request) in [
        ("text", GenerateRequest::default()),
        ("top_p", with_params(SamplingParams { top_p: Some(2.0), ..Default::default() })),
        ("top_p", with_params(SamplingParams { top_p: Some(f32::NAN), ..Default::default() })),
    ] {
        let status = generate(&server, request).unwrap_err();
        assert_eq!(status.code(), Code::InvalidArgument);
        assert!(status.message().starts_with(field), "{status}");
    }
    let ids = || GenerateRequest { input_ids: vec![1], ..Default::default() };
    let mut replies = generate(&server, ids()).unwrap();
    server.submitted().send(&[], Some(request::Finish::Failed("NaN".into())));
    assert_eq!(server.wait(replies.message()).unwrap_err().code(), Code::Internal);

    let replies = generate(&server, ids()).unwrap();
    let running = server.submitted();
    drop(replies);
    assert_eq!(server.cancelled(), running.id);
}

#[test]
fn the_other_calls() {
    let mut server = Server::new();
    let mut client = InferenceClient::new(channel(&server));
    let request = TokenizeRequest { text: " a".into(), add_special_tokens: None };
    assert_eq!(server.wait(client.tokenize(request)).unwrap().into_inner().tokens, [BOS, WORD]);

    server.wait(client.abort(AbortRequest { rid: "r".into(), abort_all: false })).unwrap();
    assert!(matches!(server.command(), Command::Abort(Some(name)) if name == "r"));

    let call = server.runtime.spawn(async move { client.info(InfoRequest {}).await });
    server.show(Figures { pool_tokens: 640, ..Figures::default() });
    let info = server.wait(call).unwrap().unwrap().into_inner();
    assert_eq!((info.context_length, info.max_total_num_tokens), (CONTEXT as u32, 640));
}

#[test]
fn health_follows_the_engine_and_all_else_needs_the_key() {
    let server = Server::with_flags("--api-key sesame");
    let status = generate(&server, with_params(SamplingParams::default())).unwrap_err();
    assert_eq!(status.code(), Code::Unauthenticated);
    let reflect = |authorization: &str| {
        let symbol = MessageRequest::FileContainingSymbol(inference_server::SERVICE_NAME.into());
        let question = ServerReflectionRequest { message_request: Some(symbol), host: "".into() };
        let mut call = Request::new(stream::iter([question]));
        call.metadata_mut().insert("authorization", authorization.parse().unwrap());
        let mut client = ServerReflectionClient::new(channel(&server));
        let answer = async { client.server_reflection_info(call).await?.get_mut().message().await };
        server.wait(answer).map(|answer| answer.is_some()).map_err(|status| status.code())
    };
    assert_eq!(reflect("Bearer sesam"), Err(Code::Unauthenticated));
    assert_eq!(reflect("Bearer sesame"), Ok(true));

    let mut health = HealthClient::new(channel(&server));
    let mut states = server.wait(health.watch(HealthCheckRequest::default())).unwrap().into_inner();
    let mut next = || server.wait(states.next()).unwrap().unwrap().status();
    assert_eq!(next(), ServingStatus::Serving);
    server.inbox.state.send_replace(State::Unavailable("the server is shutting down"));
    assert_eq!(next(), ServingStatus::NotServing);
}
