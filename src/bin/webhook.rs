/// A request's small allocations are freed on another thread, which is slow with the system allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() {
    sluice_core::run::<sluice_webhook::Webhook>()
}
