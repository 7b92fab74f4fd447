fn main() {
    sluice_core::run::<sluice_core::chat::Chat<sluice_web::Web>>()
}
