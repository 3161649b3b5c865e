//! The pacer from Rust. `python/tests/test_pacer.py` tries its verbs and faults on every store.

#![cfg(feature = "pacer")]

use std::time::{Duration, Instant};

use tidegate::pacer::{AcquireError, Call, Pacer};
use tidegate_testkit::{Cluster, PATIENCE, sum_over_threads};

fn has_room(pacer: &Pacer, call: Call) -> bool {
    pacer.acquire(&call.timeout(Duration::from_millis(10))).map(|mut it| it.cancel()).is_ok()
}

#[test]
fn threads_and_pacers_on_a_cluster_admit_exactly_a_windows_limit() {
    let cluster = Cluster::start();
    let options = Pacer::builder([("requests", "2000/second; 100/day")]);
    let options = options.name("partner").store(cluster.url()).timeout(PATIENCE);
    let pacers = [(); 3].map(|()| options.clone().build().unwrap());
    for key in ["a", "b"] {
        let (started, call) = (Instant::now(), Call::new().key(key).timeout(PATIENCE));
        let admit =
            |thread: usize| (0..10).filter(|_| pacers[thread % 3].acquire(&call).is_ok()).count();
        assert_eq!(sum_over_threads(10, admit), 100);
        assert!(started.elapsed() >= Duration::from_millis(48));
        assert!(pacers.iter().all(|pacer| !has_room(pacer, Call::new().key(key))));
    }
}

#[test]
fn keys_that_still_count_survive_many_others() {
    let pacer =
        Pacer::builder([("requests", "1/millisecond"), ("tokens", "1/day")]).build().unwrap();
    let call = Call::new().key("kept").cost("tokens", 1).timeout(Duration::ZERO);
    drop(pacer.acquire(&call).unwrap());
    assert!((0..20_000_u64).all(|key| pacer.try_acquire(&Call::new().key(key)).unwrap().is_some()));
    assert_eq!(pacer.acquire(&call).unwrap_err(), AcquireError::TimedOut);
}

#[cfg(feature = "axum")]
mod layer {
    use std::convert::Infallible;
    use std::future::{Ready, ready};
    use std::pin::pin;
    use std::task::{Context, Poll, Waker};

    use http::{Request, Response};
    use http_body::Body;
    use tidegate::tower::PaceLayer;
    use tower_layer::Layer;
    use tower_service::Service;

    use super::*;

    /// Answers with the status in the request's body.
    #[derive(Clone)]
    struct Partner {
        is_ready: bool,
    }

    impl Service<Request<u16>> for Partner {
        type Response = Response<axum::body::Body>;
        type Error = Infallible;
        type Future = Ready<Result<Self::Response, Infallible>>;

        fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
            if self.is_ready { Poll::Ready(Ok(())) } else { Poll::Pending }
        }

        fn call(&mut self, request: Request<u16>) -> Self::Future {
            let body = r#"{"usage": {"prompt_tokens": 10, "completion_tokens": 40}}"#;
            let response = Response::builder().status(*request.body()).header("retry-after", "600");
            ready(Ok(response.body(body.into()).unwrap()))
        }
    }

    #[test]
    fn it_paces_observes_settles_and_charges_only_what_is_sent() {
        let pacer = Pacer::builder([("tokens", "1/day burst 1000")]).in_flight(1).build().unwrap();
        let layer =
            PaceLayer::new(pacer.clone()).key(|head| head.uri.to_string()).cost("tokens", |_| 900);
        let fits = |tokens| has_room(&pacer, Call::new().key("/").cost("tokens", tokens));
        let context = &mut Context::from_waker(Waker::noop());
        let send = |is_ready, request| {
            let mut response = layer.layer(Partner { is_ready }).call(request);
            response.as_mut().poll(&mut Context::from_waker(Waker::noop()))
        };

        assert!(send(false, Request::new(200)).is_pending());
        let Poll::Ready(Ok(response)) = send(true, Request::new(200)) else { panic!("no room") };
        assert!(!fits(0), "the call is in flight");
        assert!(pin!(response.into_body()).poll_frame(context).is_ready());
        assert!(fits(950) && !fits(951));

        let mut hurried = Request::new(200);
        hurried.extensions_mut().insert(Call::new().cost("pixels", 1));
        let Poll::Ready(Err(error)) = send(true, hurried) else { panic!("it was sent") };
        assert!(error.is::<AcquireError>());

        let mut refused = Request::new(429);
        *refused.uri_mut() = "/other".parse().unwrap();
        assert!(send(true, refused).is_ready());
        assert!(!has_room(&pacer, Call::new().key("/other")));
    }
}
