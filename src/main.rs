fn main() -> std::process::ExitCode {
    sweep::main(sweep::built_in())
}
