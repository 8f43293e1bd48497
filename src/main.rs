#[global_allocator]
static ALLOCATOR: whittle::Allocator = whittle::Allocator;

fn main() -> std::process::ExitCode {
    whittle::run()
}
