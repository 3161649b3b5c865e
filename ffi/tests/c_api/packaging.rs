use std::collections::BTreeSet;

use tidegate_testkit::Redis;

use crate::running::{command, run};
use crate::toolchain::{compiler, pkg_config, prefix, program_source, scratch};
use crate::{header, stored};

#[test]
fn both_libraries_export_the_functions_of_the_header_and_nothing_else() {
    let declared: BTreeSet<_> = header::functions().into_iter().map(|(name, _)| name).collect();
    for (table, library) in [("--dynamic", "libtidegate.so"), ("--extern-only", "libtidegate.a")] {
        let library = prefix().join("lib").join(library);
        let symbols = run(command("nm").args([table, "--defined-only"]).arg(library));
        let names = symbols.lines().filter_map(|line| line.split(' ').nth(2));
        assert_eq!(names.map(str::to_owned).collect::<BTreeSet<_>>(), declared);
    }
}

#[test]
fn the_shared_library_has_a_soname_and_the_package_a_version() {
    let dynamic = run(command("readelf").arg("-d").arg(prefix().join("lib/libtidegate.so.0")));
    assert!(dynamic.contains("[libtidegate.so.0]"), "{dynamic}");
    assert_eq!(pkg_config(&["--modversion"]), [env!("CARGO_PKG_VERSION")]);
}

#[test]
fn the_static_library_links_beside_another_rust_library() {
    let (other, program) = (scratch("libother.a"), scratch("two_runtimes"));
    run(command("rustc")
        .args(["--crate-type=staticlib", "--edition=2024", "-o"])
        .args([&other, &program_source("other_library.rs")]));
    let libraries = pkg_config(&["--static", "--libs"]);
    let libraries = libraries.iter().map(|flag| flag.replace("-ltidegate", "-l:libtidegate.a"));
    run(compiler(&program_source("two_runtimes.c"), &program).arg(other).args(libraries));
    run(&mut command(program));
}

#[test]
fn a_host_may_unload_the_library_while_it_syncs() {
    let (redis, host) = (Redis::start(), scratch("plugin_host"));
    run(compiler(&program_source("plugin_host.c"), &host).arg("-ldl"));
    run(command(host).arg(prefix().join("lib/libtidegate.so.0")).arg(redis.url()));
    assert_eq!(stored(&redis, "plugin"), 1);
}
