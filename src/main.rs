fn main() -> std::process::ExitCode {
    whittle::run()
}
