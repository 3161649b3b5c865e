//! From a request to a verdict, by the options of one middleware or decorator.

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList};
use pyo3::{PyTraverseError, PyVisit, intern};
use tidegate::Key as _;
use tidegate::http::{self, Bill, HeaderStyle, Methods, RequestKey, RouteMap, Routed};

use crate::arguments::{self, Key};
use crate::claim::Claim;
use crate::decision::Decision;
use crate::error::exception;
use crate::hooks::{Answers, Stop, call};
use crate::http::{Entry, Place, Verdict, bytes_of};
use crate::ledger::{self, Bridge};
use crate::limit::{Limit, Setting, in_flight_with_store, with_store};
use crate::limiter::Limiter;
use crate::request::{Paths, Reader};

/// The options of one middleware or decorator.
#[pyclass(frozen, module = "tidegate._tidegate")]
pub(crate) struct Gate {
    reader: Py<Reader>,
    is_middleware: bool,
    style: HeaderStyle,
    /// For the requests that no route matches.
    limit: Option<Py<Limit>>,
    routes: RouteMap<Py<Limit>>,
    exempt: Option<Setting<Py<Paths>>>,
    /// Is called with each refusal.
    observe: Py<PyAny>,
    bridge: Py<Bridge>,
}

/// A request: as its functions are given it, as a scope or environ, and its ledger.
#[derive(Clone, Copy)]
pub(crate) struct Visit<'a, 'py> {
    pub(crate) request: &'a Bound<'py, PyAny>,
    pub(crate) raw: &'a Bound<'py, PyDict>,
    pub(crate) ledger: &'a Bound<'py, PyDict>,
    /// Whether this gate has just checked it for another reading of its path.
    pub(crate) is_repeated: bool,
}

#[pymethods]
impl Gate {
    #[new]
    #[pyo3(signature = (reader, *, is_middleware, headers, limit, routes, methods, exempt, observe, bridge))]
    #[expect(clippy::too_many_arguments)]
    fn new(
        reader: Py<Reader>,
        is_middleware: bool,
        headers: &str,
        limit: Option<Py<Limit>>,
        routes: Vec<(String, Option<Py<Limit>>)>,
        methods: Option<Vec<String>>,
        exempt: Option<Bound<'_, PyAny>>,
        observe: Py<PyAny>,
        bridge: Py<Bridge>,
    ) -> PyResult<Self> {
        bridge.get().add_gate(reader.get().is_asgi);
        let style = headers.parse().map_err(exception)?;
        let mut routes = RouteMap::new(routes).map_err(exception)?;
        routes.set_methods(methods.map_or(Ok(Methods::ALL), Methods::new).map_err(exception)?);
        let exempt = exempt.map(|given| Setting::of(given, |paths| Ok(paths.extract()?)));
        Ok(Self {
            reader,
            is_middleware,
            style,
            limit,
            routes,
            exempt: exempt.transpose()?,
            observe,
            bridge,
        })
    }

    /// The verdict, `None` for an exempt request, or a `Claim` for one that still needs a permit.
    /// It may block on the store. A path with several readings gets a list of limits instead, for
    /// `check_one`.
    #[pyo3(signature = (request, raw, ledger, /))]
    fn check<'py>(
        this: &Bound<'py, Self>,
        request: &Bound<'py, PyAny>,
        raw: &Bound<'py, PyDict>,
        ledger: &Bound<'py, PyDict>,
    ) -> PyResult<Bound<'py, PyAny>> {
        Self::start(this, Visit { request, raw, ledger, is_repeated: false }, false, false)
    }

    /// `check` for async code, which gets a `Pause` where there is something to await and, if it
    /// `needs_key`, where the key function finds none.
    #[pyo3(signature = (request, raw, ledger, needs_key = false, /))]
    fn begin<'py>(
        this: &Bound<'py, Self>,
        request: &Bound<'py, PyAny>,
        raw: &Bound<'py, PyDict>,
        ledger: &Bound<'py, PyDict>,
        needs_key: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        Self::start(this, Visit { request, raw, ledger, is_repeated: false }, true, needs_key)
    }

    /// `check` on WSGI or `begin` on ASGI, for one of the limits in such a list.
    #[pyo3(signature = (limit, request, is_repeated, /))]
    fn check_one<'py>(
        this: &Bound<'py, Self>,
        limit: Py<Limit>,
        request: &Bound<'py, PyDict>,
        is_repeated: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let reader = this.get().reader.get();
        let visit = Visit { request, raw: request, ledger: request, is_repeated };
        let answers = Answers::new(reader.is_asgi);
        Self::run(this, &limit, visit, &reader.method(request)?, answers, false)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.routes.values().chain(&self.limit).try_for_each(|limit| visit.call(limit))?;
        visit.call(self.exempt.as_ref().and_then(Setting::hook))?;
        visit.call(&self.observe)
    }
}

impl Gate {
    #[inline]
    pub(crate) fn start<'py>(
        this: &Bound<'py, Self>,
        visit: Visit<'_, 'py>,
        may_await: bool,
        needs_key: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, gate) = (this.py(), this.get());
        let method = gate.reader.get().method(visit.raw)?;
        let limit = match gate.route(visit.raw, bytes_of(&method))? {
            Routed::Listed(limit) => Some(limit),
            Routed::Unlisted => gate.limit.as_ref(),
            Routed::Exempt => None,
            Routed::Several(limits) => {
                let limits = limits.into_iter().filter_map(|it| it.or(gate.limit.as_ref()));
                return Ok(PyList::new(py, Vec::from_iter(limits))?.into_any());
            }
        };
        match limit {
            Some(limit) => {
                Self::run(this, limit, visit, &method, Answers::new(may_await), needs_key)
            }
            None => Ok(py.None().into_bound(py)),
        }
    }

    #[inline]
    fn route(&self, raw: &Bound<'_, PyDict>, method: &[u8]) -> PyResult<Routed<&Py<Limit>>> {
        let find = |path: &str| match &self.exempt {
            Some(Setting::Fixed(paths)) if paths.get().0.contains(path) => Routed::Exempt,
            _ => self.routes.find(method, path),
        };
        match &self.exempt {
            None | Some(Setting::Asked(_)) if self.routes.is_empty() => Ok(find("")),
            _ => self.reader.get().with_path(raw, find),
        }
    }

    #[inline]
    fn run<'py>(
        this: &Bound<'py, Self>,
        limit: &Py<Limit>,
        visit: Visit<'_, 'py>,
        method: &Bound<'py, PyAny>,
        mut answers: Answers<'py>,
        needs_key: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = this.py();
        let awaitable = match this.get().decide(
            limit.get(),
            visit,
            bytes_of(method),
            &mut answers,
            needs_key,
        ) {
            Ok(outcome) => return Ok(outcome),
            Err(Stop::Failed(error)) => return Err(error),
            Err(Stop::Awaits(awaitable)) => Some(awaitable.unbind()),
            Err(Stop::HasNoKey) => None,
        };
        let pause = Pause {
            needs_key: needs_key && awaitable.is_some(),
            awaitable,
            gate: this.clone().unbind(),
            limit: limit.clone_ref(py),
            request: visit.request.clone().unbind(),
            raw: visit.raw.clone().unbind(),
            ledger: visit.ledger.clone().unbind(),
            is_repeated: visit.is_repeated,
            answers: answers.keep(),
        };
        Ok(Bound::new(py, pause)?.into_any())
    }

    #[inline]
    fn decide<'py>(
        &self,
        limit: &Limit,
        Visit { request, raw, ledger, is_repeated }: Visit<'_, 'py>,
        method: &[u8],
        answers: &mut Answers<'py>,
        needs_key: bool,
    ) -> Result<Bound<'py, PyAny>, Stop<'py>> {
        let py = request.py();
        if let Some(Setting::Asked(exempt)) = &self.exempt
            && answers.ask(exempt, request)?.is_truthy()?
        {
            return Ok(py.None().into_bound(py));
        }
        let limiter = match &limit.limiter {
            Some(Setting::Fixed(limiter)) => Some(limiter.bind(py).clone()),
            Some(Setting::Asked(choose)) => Some(with_store(&answers.ask(choose, request)?)?),
            None => None,
        };
        let in_flight = match &limit.in_flight {
            Some(Setting::Fixed(in_flight)) => Some(in_flight.clone_ref(py)),
            Some(Setting::Asked(choose)) => Some(answers.ask(choose, request)?)
                .filter(|chosen| !chosen.is_none())
                .map(|chosen| in_flight_with_store(&chosen))
                .transpose()?,
            None => None,
        };
        let mut chosen = None;
        if let Some(key) = &limit.key {
            chosen = chosen_key(&answers.ask(key, request)?)?;
            if needs_key && chosen.is_none() {
                return Err(Stop::HasNoKey);
            }
        }
        let cost = match &limit.cost {
            Setting::Fixed(cost) => *cost,
            Setting::Asked(cost) => arguments::cost(&answers.ask(cost, request)?)?,
        };
        let mut key = self.reader.get().key(raw, method, chosen)?;
        let claim =
            in_flight.map(|in_flight| (in_flight, PyBytes::new(py, key.as_bytes()).unbind()));
        let may_refund = claim.is_some() || limit.refund_if.is_some();
        let finish = |verdict: Option<Bound<'py, Verdict>>| match claim {
            Some((in_flight, key)) => {
                let claim = Claim { in_flight, key, verdict: verdict.map(Bound::unbind) };
                Ok(Bound::new(py, claim)?.into_any())
            }
            None => Ok(verdict.map_or_else(|| py.None().into_bound(py), Bound::into_any)),
        };
        let Some(limiter) = limiter else { return finish(None) };
        if let Some(route_of) = &limit.route_of {
            let route = answers.ask(route_of, request)?;
            key = key.for_route(
                limiter.get().core(),
                &if route.is_none() { "".into() } else { route.to_string() },
            );
        } else if method == b"OPTIONS" {
            key.register_with(limiter.get().core());
        }
        let (bridge, is_asgi) = (self.bridge.get(), self.reader.get().is_asgi);
        bridge.receive(ledger, is_asgi)?;
        let is_entering = self.is_middleware && !is_repeated;
        let middleware_id = is_entering.then(|| std::ptr::from_ref(self).addr());
        let place = Place::next(ledger, key, middleware_id)?;
        let (charge, reservation) = charge(&limiter, &place, cost, may_refund, answers)?;
        let refund_if = limit.refund_if.as_ref().map(|hook| hook.clone_ref(py));
        let entry = Entry { place, charge, reservation };
        let verdict = Bound::new(py, Verdict::of(limiter.unbind(), self.style, entry, refund_if))?;
        if !charge.decision.allowed {
            call(self.observe.bind(py), [verdict.as_any()])?;
            return Ok(verdict.into_any());
        }
        ledger::record(ledger, &verdict)?;
        if self.is_middleware {
            bridge.offer(&verdict, is_asgi)?;
        }
        finish(Some(verdict))
    }
}

#[inline]
fn chosen_key(answer: &Bound<'_, PyAny>) -> PyResult<Option<RequestKey>> {
    if answer.is_none() {
        return Ok(None);
    }
    Ok(Key::of(answer)?.with_bytes(|key| http::chosen_key(key).map(RequestKey::new)))
}

/// A cost that may be given back is reserved, so that it goes back to the window that was charged.
#[inline]
fn charge<'py>(
    limiter: &Bound<'py, Limiter>,
    place: &Place,
    cost: u64,
    may_refund: bool,
    answers: &mut Answers<'py>,
) -> Result<(http::Charge, Option<Py<PyAny>>), Stop<'py>> {
    let (py, core) = (limiter.py(), limiter.get().core());
    let paid = place.paid(core);
    let (bill, key) = (Bill::new(cost, paid), place.key.as_bytes());
    let ask = |verb| limiter.call_method1(verb, (PyBytes::new(py, key), bill.due()));
    let settle = |decision| Ok((bill.settle(core, decision), None));
    let answer = if let Some(awaited) = answers.replayed() {
        awaited
    } else if let Some(standing) = bill.standing(core, paid) {
        return settle(standing);
    } else if may_refund && answers.may_await && core.may_wait() {
        return Err(Stop::Awaits(ask(intern!(py, "areserve"))?));
    } else if may_refund {
        ask(intern!(py, "reserve"))?
    } else if !answers.may_await {
        return settle(limiter.get().decide(py, &Key::Borrowed(key), bill.due())?);
    } else if let Some(at_once) = core.try_check(key, bill.due()) {
        return settle(at_once);
    } else {
        return Err(Stop::Awaits(ask(intern!(py, "acheck"))?));
    };
    let decision =
        if may_refund { answer.getattr(intern!(py, "decision"))? } else { answer.clone() };
    let decision = decision.cast::<Decision>().map_err(PyErr::from)?.get().0;
    Ok((bill.settle(core, decision), may_refund.then(|| answer.unbind())))
}

/// A check that goes on with `resume(await awaitable)`. With no `awaitable`, the key function has
/// found no key, and `resume(None)` counts the request against its client.
#[pyclass(frozen, module = "tidegate._tidegate")]
pub(crate) struct Pause {
    #[pyo3(get)]
    awaitable: Option<Py<PyAny>>,
    gate: Py<Gate>,
    limit: Py<Limit>,
    request: Py<PyAny>,
    raw: Py<PyDict>,
    ledger: Py<PyDict>,
    is_repeated: bool,
    answers: Vec<Py<PyAny>>,
    needs_key: bool,
}

#[pymethods]
impl Pause {
    #[pyo3(signature = (answer, /))]
    fn resume<'py>(&self, answer: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let py = answer.py();
        let earlier = self.answers.iter().map(|earlier| earlier.bind(py).clone());
        let answers = Answers::replay(earlier.chain(self.awaitable.is_some().then_some(answer)));
        let (request, raw) = (self.request.bind(py), self.raw.bind(py));
        let visit =
            Visit { request, raw, ledger: self.ledger.bind(py), is_repeated: self.is_repeated };
        let method = self.gate.get().reader.get().method(raw)?;
        Gate::run(self.gate.bind(py), &self.limit, visit, &method, answers, self.needs_key)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.awaitable)?;
        visit.call(&self.request)?;
        visit.call(&self.raw)?;
        visit.call(&self.ledger)
    }
}
