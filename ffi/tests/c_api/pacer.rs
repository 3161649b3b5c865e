//! The pacer from C.

use tidegate_testkit::Redis;

use crate::running::{command, run};
use crate::toolchain::{program, scratch};

#[test]
fn a_pacer_works_on_every_store() {
    let (redis, shm) = (Redis::start(), format!("shm://{}", scratch("pacer-shm").display()));
    for store in ["memory://".into(), shm, redis.url()] {
        run(command(program("pacer.c")).arg(store));
    }
}
