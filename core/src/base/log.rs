//! Warnings for the operator.

/// Logs a warning through the `log` crate, or to stderr if no logger accepts it.
pub(crate) fn warn(message: &str) {
    if log::log_enabled!(target: "tidegate", log::Level::Warn) {
        log::warn!(target: "tidegate", "{message}");
    } else {
        write_to_stderr(&format!("tidegate: {message}\n"));
    }
}

/// `eprintln!` takes a lock, which a child forked at that moment would inherit locked. SIGPIPE is
/// blocked and then consumed, since it would kill a C program whose stderr has no reader.
fn write_to_stderr(line: &str) {
    // SAFETY: zeros are a valid `sigset_t`, and every pointer is valid for its call.
    unsafe {
        let [mut pipe, mut before, mut pending] = std::mem::zeroed::<[libc::sigset_t; 3]>();
        libc::sigemptyset(&mut pipe);
        libc::sigaddset(&mut pipe, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &pipe, &mut before);
        if rustix::io::write(std::io::stderr(), line.as_bytes()) == Err(rustix::io::Errno::PIPE)
            && libc::sigpending(&mut pending) == 0
            && libc::sigismember(&pending, libc::SIGPIPE) == 1
        {
            libc::sigwait(&pipe, &mut 0);
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
    }
}
