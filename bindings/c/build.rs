//! Names the shared library, so that a program linked to it does not record the build's path.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    match std::env::var("CARGO_CFG_TARGET_OS").as_deref() {
        Ok("linux" | "android") => {
            println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libtokscope.so");
        }
        Ok("macos" | "ios") => {
            println!("cargo::rustc-cdylib-link-arg=-Wl,-install_name,@rpath/libtokscope.dylib");
        }
        _ => {}
    }
}
