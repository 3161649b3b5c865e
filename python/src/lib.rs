//! The private extension module under the `tidegate` package.
//!
//! No thread of the core ever calls into Python, so none can hang an interpreter that is exiting.
//! Their warnings reach it through `logging`'s writer.
//!
//! It runs in sub-interpreters that share the GIL. So no static holds a Python module or anything
//! of one, and nothing calls `Python::attach` where PyO3 does not know that the thread is attached.

mod admin;
mod arguments;
mod asgi;
mod bell;
mod blocking;
mod call;
mod claim;
mod clock;
mod command;
mod decision;
mod error;
mod forks;
mod gate;
mod hooks;
mod http;
mod in_flight;
mod ledger;
mod limit;
mod limiter;
mod logging;
mod pacer;
mod process;
mod recycling;
mod reporter;
mod request;
mod reservation;
mod sandbox;
mod shortcuts;
mod status;
mod together;

use pyo3::prelude::*;

#[pymodule(gil_used = false)]
fn _tidegate(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("StoreError", module.py().get_type::<error::StoreError>())?;
    module.add("ADMISSION", ledger::ADMISSION)?;
    module.add("ROUTE_VERDICTS", asgi::ROUTE_VERDICTS)?;
    module.add_class::<admin::Admin>()?;
    module.add_class::<asgi::Entrance>()?;
    module.add_class::<asgi::Sender>()?;
    module.add_class::<bell::Bell>()?;
    module.add_class::<claim::Claim>()?;
    module.add_class::<clock::ManualClock>()?;
    module.add_class::<decision::Decision>()?;
    module.add_class::<gate::Gate>()?;
    module.add_class::<gate::Pause>()?;
    module.add_class::<http::Verdict>()?;
    module.add_class::<in_flight::InFlight>()?;
    module.add_class::<in_flight::Permit>()?;
    module.add_class::<ledger::Bridge>()?;
    module.add_class::<limit::Limit>()?;
    module.add_class::<limiter::Limiter>()?;
    module.add_class::<pacer::Pacer>()?;
    module.add_class::<pacer::Ticket>()?;
    module.add_class::<reporter::Reporter>()?;
    module.add_class::<request::Paths>()?;
    module.add_class::<request::Reader>()?;
    module.add_class::<reservation::Reservation>()?;
    module.add_class::<sandbox::Sandbox>()?;
    recycling::start(module.py())?;
    shortcuts::add_to_limiter(module.py())?;
    module.add_function(wrap_pyfunction!(command::run_command, module)?)?;
    module.add_function(wrap_pyfunction!(logging::pause_logging, module)?)?;
    module.add_function(wrap_pyfunction!(logging::resume_logging, module)?)?;
    module.add_function(wrap_pyfunction!(logging::start_logging, module)?)?;
    module.add_function(wrap_pyfunction!(logging::stop_logging, module)?)?;
    module.add_function(wrap_pyfunction!(process::close_after_interpreter, module)?)?;
    module.add_function(wrap_pyfunction!(process::close_all, module)?)?;
    module.add_function(wrap_pyfunction!(process::close_and_exit, module)?)?;
    module.add_function(wrap_pyfunction!(process::rejoin_all, module)?)?;
    module.add_function(wrap_pyfunction!(status::rate_text, module)?)?;
    module.add_function(wrap_pyfunction!(together::acheck_all, module)?)?;
    module.add_function(wrap_pyfunction!(together::check_all, module)?)?;
    Ok(())
}
