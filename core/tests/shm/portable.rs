//! The switch under which `tests/run` tries the code that other systems use in place of Linux's.

use std::fs;

use crate::apart::{given_folder, this_test};
use crate::{Limiter, Store, TEN};

/// Where a file's header has the boot id, which only Linux tells.
const BOOT_ID: std::ops::Range<usize> = 88..96;

#[test]
fn the_switch_takes_effect() {
    if let Some(folder) = given_folder() {
        let url = format!("shm://{}", folder.display());
        return assert!(Limiter::builder(TEN).name("api").store(url).build().unwrap().allow("k"));
    }
    let Store(folder) = Store::new();
    let child = this_test(folder.path()).env("TIDEGATE_TEST_PORTABLE", "1").output().unwrap();
    assert!(child.status.success(), "{child:?}");
    let mut files = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path());
    let table = files.find(|path| path.extension().is_some_and(|it| it == "tidegate")).unwrap();
    let has_boot_id = fs::read(table).unwrap()[BOOT_ID] != [0; 8];
    assert_eq!(has_boot_id, cfg!(target_os = "linux") && !cfg!(debug_assertions));
}
