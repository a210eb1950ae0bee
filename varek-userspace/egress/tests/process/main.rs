//! The egress process alone, so that its tests need not build the whole of `varek`.

fn main() -> std::process::ExitCode {
    varek_egress::main()
}
