fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // CMakeLists.txt installs a link of this name.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libtidegate.so.0");
    // Threads and the exit and fork handlers run this code after `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
