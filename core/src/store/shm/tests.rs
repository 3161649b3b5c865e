//! Files that only another build, boot or namespace could have written.

use std::path::PathBuf;
use std::time::Duration;

use tempfile::TempDir;
use tidegate_testkit::wait_until;

use super::folder;
use super::header::{FileHeader, Format, TABLE_SUFFIX};
use crate::api::limiter::Limiter;
use crate::base::clock::SECOND;
use crate::base::error::Error;

fn build(folder: &TempDir) -> Result<Limiter, Error> {
    let store = format!("shm://{}/store", folder.path().display());
    Limiter::builder("10/366 days").name("api").store(store).max_keys(100).build()
}

fn table(folder: &TempDir) -> PathBuf {
    let folder = folder::Folder::of(&format!("shm://{}/store", folder.path().display())).unwrap();
    folder.files("", TABLE_SUFFIX).unwrap().remove(0)
}

fn rewrite(folder: &TempDir, change: impl FnOnce(&mut FileHeader)) {
    let file = folder::open(&table(folder)).unwrap().unwrap();
    let mut header = FileHeader::read(&file).unwrap();
    change(&mut header);
    header.write(&file).unwrap();
}

/// A child that another test is starting holds a copy of every open file for a moment.
fn leave(limiter: Limiter, folder: &TempDir) {
    drop(limiter);
    let file = folder::open(&table(folder)).unwrap().unwrap();
    wait_until("the table is free", || file.try_lock().is_ok());
    file.unlock().unwrap();
}

#[test]
fn a_foreign_table_is_an_error_while_in_use_and_then_starts_clean() {
    type Change = fn(&mut FileHeader);
    let changes: [(Change, &str); 6] = [
        (|header| header.format = Format::Paged { page_size: 1 }, "laid out by a different build"),
        (|header| header.hash ^= 1, "hashes keys differently"),
        (|header| header.timebase.boot ^= 2, "another host"),
        (|header| header.timebase.shift[0] += 60, "time namespace"),
        (|header| header.timebase.reading += 3600 * SECOND, "another monotonic clock"),
        (|header| header.id.name.text.push('x'), "another limiter"),
    ];
    for (change, cause) in changes {
        let folder = TempDir::new().unwrap();
        let first = build(&folder).unwrap();
        first.charge("k", 4).unwrap();
        rewrite(&folder, change);
        let error = build(&folder).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
        assert_eq!(first.peek("k", 1).remaining, 6);
        leave(first, &folder);
        assert_eq!(build(&folder).unwrap().peek("k", 1).remaining, 10, "{cause}");
    }
}

#[test]
fn without_a_boot_id_a_reboot_shows_in_the_clocks_origin() {
    for (moved, remaining) in [(0, 6), (600 * SECOND, 10)] {
        let folder = TempDir::new().unwrap();
        let first = build(&folder).unwrap();
        first.charge("k", 4).unwrap();
        leave(first, &folder);
        rewrite(&folder, |header| {
            header.timebase.boot = 0;
            header.timebase.origin -= moved;
        });
        assert_eq!(build(&folder).unwrap().peek("k", 1).remaining, remaining);
    }
}

#[test]
fn windows_follow_the_table_while_it_is_in_use_and_the_wall_clock_after() {
    let folder = TempDir::new().unwrap();
    let first = build(&folder).unwrap();
    let edge = first.check("k", 4).reset_after;
    rewrite(&folder, |header| header.timebase.origin -= 3600 * SECOND);
    let hours_late = |limiter: &Limiter| {
        let late = limiter.peek("k", 1).reset_after + Duration::from_secs(1800) - edge;
        late.as_secs() / 3600
    };
    assert_eq!(hours_late(&build(&folder).unwrap()), 1);
    leave(first, &folder);
    let alone = build(&folder).unwrap();
    assert_eq!((hours_late(&alone), alone.peek("k", 1).remaining), (0, 6));
    assert_eq!(hours_late(&build(&folder).unwrap()), 0);
}

#[test]
fn the_default_folder_depends_on_the_user_alone() {
    let expected = format!("tidegate-{}", rustix::process::geteuid().as_raw());
    let folder = folder::Folder::of("shm://").unwrap();
    assert!(
        ["/dev/shm", "/tmp"].iter().any(|at| folder.path() == PathBuf::from(at).join(&expected))
    );
}
