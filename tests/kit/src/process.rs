//! A child process that never outlives the test.

use std::io;
use std::process::{Child, Command};
use std::sync::mpsc;

pub(crate) struct Process {
    child: Child,
    /// A forked copy of the test must leave the child alone.
    owner: u32,
    _keeper: mpsc::Sender<()>,
}

impl Process {
    pub fn spawn(mut command: Command) -> io::Result<Self> {
        #[cfg(target_os = "linux")]
        die_with_parent(&mut command);
        let (report, spawned) = mpsc::channel();
        let (_keeper, released) = mpsc::channel::<()>();
        // The death signal comes when the spawning thread ends, so that thread must be our own.
        std::thread::spawn(move || {
            let _ = report.send(command.spawn());
            let _ = released.recv();
        });
        Ok(Self {
            child: spawned.recv().expect("the spawning thread reports")?,
            owner: std::process::id(),
            _keeper,
        })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn has_exited(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    /// Returns once the process has stopped.
    pub fn freeze(&self) {
        self.signal(libc::SIGSTOP);
        // SAFETY: all-zero bytes are a valid `siginfo_t`, and it outlives the call.
        unsafe {
            let mut info = std::mem::zeroed();
            let events = libc::WSTOPPED | libc::WEXITED | libc::WNOWAIT;
            libc::waitid(libc::P_PID, self.id(), &mut info, events);
        }
    }

    pub fn thaw(&self) {
        self.signal(libc::SIGCONT);
    }

    fn signal(&self, signal: libc::c_int) {
        // SAFETY: `kill` takes no pointers, and the id is that of our unreaped child.
        unsafe { libc::kill(self.id() as libc::pid_t, signal) };
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::process::id() == self.owner {
            let _ = self.child.kill();
            let _ = self.child.wait();
        }
    }
}

#[cfg(target_os = "linux")]
fn die_with_parent(command: &mut Command) {
    use std::os::unix::process::CommandExt;

    let parent = std::process::id() as libc::pid_t;
    // SAFETY: the hook makes only system calls that are safe between fork and exec.
    unsafe {
        command.pre_exec(move || {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            if libc::getppid() != parent {
                libc::_exit(1);
            }
            Ok(())
        });
    }
}
